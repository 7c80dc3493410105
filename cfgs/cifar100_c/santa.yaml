# The settings of mariodoebler/test-time-adaptation, which are for a WideResNet. It needs SOURCE.DATA_DIR.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: santa
TEST:
  BATCH_SIZE: 200
OPTIM:
  METHOD: Adam
  LR: 1e-3
