# Needs labelled source images: set SOURCE.DATA_DIR.
_BASE_: folder/base
MODEL:
  ADAPTATION: foa
TEST:
  BATCH_SIZE: 64
