# The settings of mariodoebler/test-time-adaptation. On CIFAR it has them only for CNNs, at batch 200.
# Needs labelled source images: set SOURCE.DATA_DIR.
_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: eata
TEST:
  BATCH_SIZE: 64
EATA:
  FISHER_WEIGHT: 2000
