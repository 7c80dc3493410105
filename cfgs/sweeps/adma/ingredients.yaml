# Continual-MAE's Table 8: random against distribution-aware masks, with and without HOG.
# For Table 5 and Figure 4: BENCHMARK cifar10_c MODEL.CKPT_PATH ...
BENCHMARK: imagenet_c
TEST.ANALYSE: true
GRID:
  - CFG: source
  - CFG: adma
    ADMA.MASKING: [random, dropout]
    ADMA.HOG_WEIGHT: [0, 0.5]
