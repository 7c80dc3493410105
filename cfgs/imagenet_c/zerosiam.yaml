_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: zerosiam
TEST:
  BATCH_SIZE: 64
