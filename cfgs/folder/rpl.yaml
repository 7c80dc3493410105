_BASE_: folder/base
MODEL:
  ADAPTATION: rpl
TEST:
  BATCH_SIZE: 64
