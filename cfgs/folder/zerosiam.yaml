_BASE_: folder/base
MODEL:
  ADAPTATION: zerosiam
TEST:
  BATCH_SIZE: 64
