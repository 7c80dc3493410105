# The paper's method and learning rate. It gives no batch size, so this is that of CIFAR-10-C.
# The paper's adapters start from a warm-up that it does not describe, so ADMA.ADAPTERS is off.
_BASE_: cifar100_c/base
MODEL:
  ADAPTATION: adma
TEST:
  BATCH_SIZE: 20
OPTIM:
  METHOD: Adam
  LR: 1e-5
