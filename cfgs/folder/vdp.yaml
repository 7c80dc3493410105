# An unofficial implementation, with our settings: the method has no public code.
_BASE_: folder/base
MODEL:
  ADAPTATION: vdp
TEST:
  BATCH_SIZE: 50
