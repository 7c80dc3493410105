_BASE_: folder/base
MODEL:
  ADAPTATION: tent
TEST:
  BATCH_SIZE: 64
