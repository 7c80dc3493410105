_BASE_: cifar10_c/base
MODEL:
  ADAPTATION: source
TEST:
  BATCH_SIZE: 4
