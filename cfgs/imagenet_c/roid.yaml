# The settings of mariodoebler/test-time-adaptation. On CIFAR it has them only for CNNs, at batch 200.
_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: roid
TEST:
  BATCH_SIZE: 64
