# The paper's tuned settings. The learning rate follows the batch size unless OPTIM.LR fixes it.
_BASE_: cifar10_c/base
MODEL:
  ADAPTATION: midea
TEST:
  BATCH_SIZE: 4
MIDEA:
  LR_PER_IMAGE: 1.25e-5  # 5e-5 at batch 4
  EMA_ATTENTION: 0.9
  EMA_OTHER: 0.99
  SHIFT: 0.08333  # 32 of 384 pixels
