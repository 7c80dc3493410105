# Needs the input statistics of the training images. Those for an ImageNet model are in the package.
_BASE_: folder/base
MODEL:
  ADAPTATION: input_alignment
TEST:
  BATCH_SIZE: 16
