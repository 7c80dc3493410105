# The settings of the REM release.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: rem
TEST:
  BATCH_SIZE: 20
