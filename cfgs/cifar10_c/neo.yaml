# The published batch size.
_BASE_: cifar10_c/base
MODEL:
  ADAPTATION: neo
TEST:
  BATCH_SIZE: 64
