# No settings are published, so these are Tent's.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: pseudo_label
TEST:
  BATCH_SIZE: 50
OPTIM:
  METHOD: Adam
  LR: 3e-4
