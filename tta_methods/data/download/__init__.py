"""Download and extract published data sets."""
