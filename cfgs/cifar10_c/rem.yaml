# The settings of the REM release.
_BASE_: cifar10_c/base
MODEL:
  ADAPTATION: rem
TEST:
  BATCH_SIZE: 20
