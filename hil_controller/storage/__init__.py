"""File formats: run directories, CSV logs and exported policies."""
