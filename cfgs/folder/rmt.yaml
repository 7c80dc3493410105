# Needs labelled source images: set SOURCE.DATA_DIR.
_BASE_: folder/base
MODEL:
  ADAPTATION: rmt
TEST:
  BATCH_SIZE: 64
OPTIM:
  LR: 3e-3  # tuned for this ViT-S on held-out photographs
