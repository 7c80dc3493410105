# Needs labelled source images: set SOURCE.DATA_DIR.
# The learning rate is ours. The published ones are for CNNs: SGD 1e-2 on ImageNet-C, Adam 1e-3 on CIFAR.
_BASE_: cifar10_c/base
MODEL:
  ADAPTATION: rmt
TEST:
  BATCH_SIZE: 50
