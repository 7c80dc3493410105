# The paper's method and learning rate, at the released code's batch size.
# The paper's adapters start from a warm-up that it does not describe, so ADMA.ADAPTERS is off.
_BASE_: cifar10_c/base
MODEL:
  ADAPTATION: adma
TEST:
  BATCH_SIZE: 20
OPTIM:
  METHOD: Adam
  LR: 1e-5
