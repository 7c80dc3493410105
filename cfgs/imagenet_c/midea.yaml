# The paper's tuned settings. The learning rate follows the batch size unless OPTIM.LR fixes it.
_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: midea
TEST:
  BATCH_SIZE: 8
MIDEA:
  LR_PER_IMAGE: 1.25e-6  # 1e-5 at batch 8
  EMA_ATTENTION: 0.9
  EMA_OTHER: 0.99
