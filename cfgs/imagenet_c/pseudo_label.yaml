# No settings are published, so these are Tent's.
_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: pseudo_label
TEST:
  BATCH_SIZE: 64
OPTIM:
  METHOD: SGD
  LR: 1e-4
