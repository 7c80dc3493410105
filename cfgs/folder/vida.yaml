# The published runs start from adapters trained on source data: set SOURCE.DATA_DIR for that warm-up.
_BASE_: folder/base
MODEL:
  ADAPTATION: vida
TEST:
  BATCH_SIZE: 50
