"""Users' tables, as they come."""
