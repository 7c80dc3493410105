"""Configs: yacs merges files and overrides, and one validation turns the result into a frozen `Config`."""
