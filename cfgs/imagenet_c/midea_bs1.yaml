# The batch-size-1 row of the paper's Table 6.
_BASE_: imagenet_c/midea
TEST:
  BATCH_SIZE: 1
MIDEA:
  LR_PER_IMAGE: 1e-6
