# MiDEA's settings, which SCALAR keeps.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: scalar
TEST:
  BATCH_SIZE: 4
SCALAR:
  LR_PER_IMAGE: 1.25e-5
  EMA_ATTENTION: 0.999
  EMA_OTHER: 0.9999
  SHIFT: 0.08333  # 32 of 384 pixels
