# The settings of mariodoebler/test-time-adaptation. On CIFAR it has them only for CNNs, at batch 200.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: sar
TEST:
  BATCH_SIZE: 50
