# The published batch size.
_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: neo
TEST:
  BATCH_SIZE: 64
