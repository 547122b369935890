"""Proving on synthetic data that a machine can embed and train, and how fast."""
