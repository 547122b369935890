"""The data layer: the lake's tables, SQL over them, and bringing users' files in."""
