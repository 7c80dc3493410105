_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: spa
TEST:
  BATCH_SIZE: 64
