# EATA without its Fisher term, so without source data.
_BASE_: folder/eata
DESC: ETA
EATA:
  FISHER_WEIGHT: 0
