"""Studies: from a YAML file to fits, predictions and tracked runs."""
