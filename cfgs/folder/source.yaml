_BASE_: folder/base
MODEL:
  ADAPTATION: source
TEST:
  BATCH_SIZE: 64
