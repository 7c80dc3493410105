# The settings of the ViDA release.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: tent
TEST:
  BATCH_SIZE: 50
OPTIM:
  METHOD: Adam
  LR: 3e-4
