"""Fitting models to bags."""
