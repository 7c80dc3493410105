"""Wrappers that give methods one interface to any network."""
