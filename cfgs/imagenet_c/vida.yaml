# The settings of the ViDA release.
# The published runs start from adapters trained on source data: set SOURCE.DATA_DIR for that warm-up.
_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: vida
TEST:
  BATCH_SIZE: 50
