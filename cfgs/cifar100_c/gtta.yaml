# The settings of mariodoebler/test-time-adaptation. It needs SOURCE.DATA_DIR.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: gtta
TEST:
  BATCH_SIZE: 200
