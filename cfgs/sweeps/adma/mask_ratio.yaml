# Continual-MAE's Figure 6. Set MODEL.CKPT_PATH.
BENCHMARK: cifar10_c
GRID:
  - CFG: source
  - CFG: adma
    ADMA.MASK_RATIO: [0.3, 0.4, 0.5, 0.6, 0.7, 0.8]
