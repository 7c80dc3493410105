# The settings of the ViDA release.
_BASE_: cifar10_c/base
MODEL:
  ADAPTATION: cotta
TEST:
  BATCH_SIZE: 4
OPTIM:
  METHOD: Adam
  LR: 1e-3
COTTA:
  THRESHOLD: 0.92
  SYMMETRIC: False
  RESTORE: 0.01
