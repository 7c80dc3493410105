_BASE_: folder/base
MODEL:
  ADAPTATION: roid
TEST:
  BATCH_SIZE: 64
