"""One file per source of models. The loader registry imports every file in this package."""
