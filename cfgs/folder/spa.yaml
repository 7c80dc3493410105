_BASE_: folder/base
MODEL:
  ADAPTATION: spa
TEST:
  BATCH_SIZE: 64
