"""The demo, which runs the whole job on a small synthetic cohort."""
