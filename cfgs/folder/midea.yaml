# Tuned for users' classifiers. `domains/midea` and `tta-bench adapt` use the same preset.
_BASE_: folder/base
MODEL:
  ADAPTATION: midea
TEST:
  BATCH_SIZE: 8
MIDEA:
  PRESET: custom_model
