# The settings of mariodoebler/test-time-adaptation, which are for a WideResNet.
_BASE_: cifar10_c/base
MODEL:
  ADAPTATION: memo
TEST:
  BATCH_SIZE: 1
OPTIM:
  LR: 5e-3
MEMO:
  VIEWS: 32
  CROP: shifted
