_BASE_: folder/base
MODEL:
  ADAPTATION: sar
TEST:
  BATCH_SIZE: 64
