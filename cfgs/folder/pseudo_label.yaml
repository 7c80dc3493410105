_BASE_: folder/base
MODEL:
  ADAPTATION: pseudo_label
TEST:
  BATCH_SIZE: 64
