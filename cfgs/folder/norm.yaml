_BASE_: folder/base
MODEL:
  ADAPTATION: norm
TEST:
  BATCH_SIZE: 64
