_BASE_: label_maps/base
MODEL:
  ADAPTATION: svdp
OPTIM:
  LR: 1e-5
SVDP:
  PROMPT_PIXELS: 49
  SCALES: [0.75, 1, 1.25]
