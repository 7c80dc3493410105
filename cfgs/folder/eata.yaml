# Needs labelled source images: set SOURCE.DATA_DIR.
_BASE_: folder/base
MODEL:
  ADAPTATION: eata
TEST:
  BATCH_SIZE: 64
EATA:
  FISHER_WEIGHT: 2000
