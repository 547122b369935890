"""Running the compute layer on Ray."""
