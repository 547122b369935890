"""Small helpers that know nothing of pathology."""
