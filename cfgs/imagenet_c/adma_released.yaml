# The recipe of the authors' code, which was released for CIFAR-10-C only.
_BASE_: imagenet_c/adma
DESC: released recipe
ADMA:
  MASKING: augmentation
  VIEWS: 10
  RESTORE: 0.01
