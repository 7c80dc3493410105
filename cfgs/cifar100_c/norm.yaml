# On a ViT this equals Source: choose a CNN with MODEL.ARCH or MODEL.CKPT_PATH.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: norm
TEST:
  BATCH_SIZE: 200
