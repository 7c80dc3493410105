# MiDEA's settings, which SCALAR keeps.
_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: scalar
TEST:
  BATCH_SIZE: 8
