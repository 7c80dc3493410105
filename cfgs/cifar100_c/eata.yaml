# The settings of mariodoebler/test-time-adaptation. On CIFAR it has them only for CNNs, at batch 200.
# Needs labelled source images: set SOURCE.DATA_DIR.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: eata
TEST:
  BATCH_SIZE: 50
OPTIM:
  METHOD: Adam
  LR: 1e-3
EATA:
  FISHER_WEIGHT: 1
  DIVERSITY_MARGIN: 0.1
