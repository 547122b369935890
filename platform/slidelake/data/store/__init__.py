"""The lake's Lance tables and the rules for committing to them."""
