"""The version of slidelake."""

__version__ = "0.1.0"
