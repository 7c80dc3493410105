_BASE_: folder/base
MODEL:
  ADAPTATION: adacontrast
TEST:
  BATCH_SIZE: 64
