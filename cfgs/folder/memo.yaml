_BASE_: folder/base
MODEL:
  ADAPTATION: memo
TEST:
  BATCH_SIZE: 1
