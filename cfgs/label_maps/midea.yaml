_BASE_: label_maps/base
MODEL:
  ADAPTATION: midea
OPTIM:
  LR: 1e-4
MIDEA:
  MIM_WEIGHT: 0.1
