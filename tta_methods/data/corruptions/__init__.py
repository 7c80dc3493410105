"""Generated corruptions."""
