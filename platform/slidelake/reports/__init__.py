"""Pages and figures, each self-contained."""
