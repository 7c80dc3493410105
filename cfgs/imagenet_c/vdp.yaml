# An unofficial implementation, with our settings: the method has no public code.
_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: vdp
TEST:
  BATCH_SIZE: 50
