# EATA without its Fisher term, so without source data.
_BASE_: cifar10_c/eata
DESC: ETA
EATA:
  FISHER_WEIGHT: 0
