"""The patches of each patient, ready to be batched."""
