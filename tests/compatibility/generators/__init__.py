"""Scripts that generated the archives. Each uses its release's API and names: exclude them from renames."""
