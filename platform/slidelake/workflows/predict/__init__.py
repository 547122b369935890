"""Applying a study's model to new slides."""
