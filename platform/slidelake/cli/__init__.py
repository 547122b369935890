"""The command line: a thin skin over the Lake API."""
