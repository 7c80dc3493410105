# No settings are published, so these are Tent's.
_BASE_: cifar10_c/base
MODEL:
  ADAPTATION: pseudo_label
TEST:
  BATCH_SIZE: 4
OPTIM:
  METHOD: Adam
  LR: 1e-3
