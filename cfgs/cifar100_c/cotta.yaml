# The settings of the ViDA release.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: cotta
TEST:
  BATCH_SIZE: 50
OPTIM:
  METHOD: Adam
  LR: 3e-4
COTTA:
  THRESHOLD: 0.92
  SYMMETRIC: False
  RESTORE: 0.01
