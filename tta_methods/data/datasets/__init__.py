"""One module per data set. The registry imports every module in this package."""
