_BASE_: label_maps/base
MODEL:
  ADAPTATION: adma
OPTIM:
  LR: 3e-6
ADMA:
  RESTORE: 0.01
  SCALES: [0.75, 1, 1.25]
