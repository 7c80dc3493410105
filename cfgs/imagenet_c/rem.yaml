# The settings of the REM release.
_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: rem
TEST:
  BATCH_SIZE: 50
