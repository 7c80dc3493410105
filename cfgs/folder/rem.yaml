_BASE_: folder/base
MODEL:
  ADAPTATION: rem
TEST:
  BATCH_SIZE: 50
