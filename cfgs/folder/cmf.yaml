_BASE_: folder/base
MODEL:
  ADAPTATION: cmf
TEST:
  BATCH_SIZE: 64
