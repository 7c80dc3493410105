"""Aggregate run results, and render them as tables, prose, figures and HTML pages."""
