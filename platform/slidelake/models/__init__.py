"""Multiple-instance models: one file each, behind one interface."""
