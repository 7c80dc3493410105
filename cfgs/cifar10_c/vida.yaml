# The settings of the ViDA release.
# The published runs start from adapters trained on source data: set SOURCE.DATA_DIR for that warm-up.
_BASE_: cifar10_c/base
MODEL:
  ADAPTATION: vida
TEST:
  BATCH_SIZE: 40
OPTIM:
  METHOD: Adam
  LR: 1e-4
VIDA:
  ADAPTER_LR: 1e-5
  ADAPTER_EMA: 0.999
  THRESHOLD: 0.05
  SYMMETRIC: False
  RESTORE: 0.01
