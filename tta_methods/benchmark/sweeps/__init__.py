"""`tta-bench sweep`: many runs from one file."""
