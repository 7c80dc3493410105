_BASE_: folder/base
MODEL:
  ADAPTATION: scalar
TEST:
  BATCH_SIZE: 8
