_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: source
TEST:
  BATCH_SIZE: 50
