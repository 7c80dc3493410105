# An unofficial implementation, with our settings: the method has no public code.
_BASE_: folder/base
MODEL:
  ADAPTATION: versatile
TEST:
  BATCH_SIZE: 50
OPTIM:
  LR: 1e-2  # tuned for this ViT-S on held-out photographs
