_BASE_: label_maps/base
MODEL:
  ADAPTATION: tent
OPTIM:
  METHOD: Adam
  LR: 1e-4
TENT:
  HARD_LABELS: True
