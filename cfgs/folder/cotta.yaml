_BASE_: folder/base
MODEL:
  ADAPTATION: cotta
TEST:
  BATCH_SIZE: 64
