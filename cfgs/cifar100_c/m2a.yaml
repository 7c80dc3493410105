# The learning rate is that of the author's command; the released config has 1e-3.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: m2a
TEST:
  BATCH_SIZE: 20
OPTIM:
  LR: 1e-4
