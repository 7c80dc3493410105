"""Ownership of output paths, and migrations of stored formats."""
