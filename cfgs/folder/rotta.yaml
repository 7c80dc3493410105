_BASE_: folder/base
MODEL:
  ADAPTATION: rotta
TEST:
  BATCH_SIZE: 64
