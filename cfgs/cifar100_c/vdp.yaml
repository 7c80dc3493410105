# An unofficial implementation, with our settings: the method has no public code.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: vdp
TEST:
  BATCH_SIZE: 50
