# What the authors' code runs, and the only recipe with a public log.
_BASE_: cifar10_c/adma
DESC: released recipe
ADMA:
  MASKING: augmentation
  VIEWS: 10
  RESTORE: 0.01
