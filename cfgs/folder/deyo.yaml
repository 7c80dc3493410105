_BASE_: folder/base
MODEL:
  ADAPTATION: deyo
TEST:
  BATCH_SIZE: 64
