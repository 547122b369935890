"""From slides to vectors, on one device."""
