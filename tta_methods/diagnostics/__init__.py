"""The `check` command: drift detection, and estimation of the gain from adapting."""
