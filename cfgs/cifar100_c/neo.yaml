# The published batch size.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: neo
TEST:
  BATCH_SIZE: 64
