"""Bringing slides, labels and other tools' features into the lake."""
