# The settings of the ViDA release.
_BASE_: cifar10_c/base
MODEL:
  ADAPTATION: tent
TEST:
  BATCH_SIZE: 4
OPTIM:
  METHOD: Adam
  LR: 1e-3
