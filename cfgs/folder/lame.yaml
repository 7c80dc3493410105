_BASE_: folder/base
MODEL:
  ADAPTATION: lame
TEST:
  BATCH_SIZE: 64
