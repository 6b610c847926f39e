"""The bench file: its tables, their validation and the loader. Lower packages receive plain frozen data."""
