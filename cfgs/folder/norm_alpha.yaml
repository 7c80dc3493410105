_BASE_: folder/base
MODEL:
  ADAPTATION: norm
TEST:
  BATCH_SIZE: 1
NORM:
  STATISTICS: alpha
