# The settings of mariodoebler/test-time-adaptation, which are for a WideResNet.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: rpl
TEST:
  BATCH_SIZE: 200
OPTIM:
  METHOD: Adam
  LR: 1e-3
