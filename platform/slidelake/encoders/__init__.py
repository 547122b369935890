"""Patch encoders: what they are, where their weights are, and how they are built."""
