_BASE_: folder/base
MODEL:
  ADAPTATION: neo
TEST:
  BATCH_SIZE: 64
