_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: source
TEST:
  BATCH_SIZE: 64
