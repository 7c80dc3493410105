# The settings of the ViDA release.
_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: cotta
TEST:
  BATCH_SIZE: 64
OPTIM:
  METHOD: SGD
  LR: 1e-4
COTTA:
  THRESHOLD: 0.1
