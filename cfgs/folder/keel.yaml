# The same settings apply to every data set and batch size.
_BASE_: folder/base
MODEL:
  ADAPTATION: keel
TEST:
  BATCH_SIZE: 16
