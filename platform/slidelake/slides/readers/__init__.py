"""A reader for each family of file formats. Each lists the images of a file; `slide.py` chooses among them."""
