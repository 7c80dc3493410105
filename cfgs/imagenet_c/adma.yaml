# The learning rate and batch size are our choice: the paper's for CIFAR-10-C. It prints Adam at 1e-3 for ImageNet-C,
# which cannot have applied to a whole ViT-B, and gives no batch size.
# The paper's adapters start from a warm-up that it does not describe, so ADMA.ADAPTERS is off.
_BASE_: imagenet_c/base
MODEL:
  ADAPTATION: adma
TEST:
  BATCH_SIZE: 20
OPTIM:
  METHOD: Adam
  LR: 1e-5
