# Needs labelled source images: set SOURCE.DATA_DIR.
_BASE_: folder/base
MODEL:
  ADAPTATION: gtta
TEST:
  BATCH_SIZE: 64
