# Needs source images: set SOURCE.DATA_DIR.
_BASE_: folder/base
MODEL:
  ADAPTATION: actmad
TEST:
  BATCH_SIZE: 128
