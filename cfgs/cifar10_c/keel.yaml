# The same settings apply to every data set and batch size.
_BASE_: cifar10_c/base
MODEL:
  ADAPTATION: keel
TEST:
  BATCH_SIZE: 16
