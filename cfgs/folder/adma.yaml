# Tuned for users' classifiers. `domains/adma` and `tta-bench adapt` use the same preset.
_BASE_: folder/base
MODEL:
  ADAPTATION: adma
TEST:
  BATCH_SIZE: 20
ADMA:
  PRESET: custom_model
