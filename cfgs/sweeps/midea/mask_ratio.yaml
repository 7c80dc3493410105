# MiDEA's Table 4a.
BENCHMARK: imagenet_c
GRID:
  - CFG: source
  - CFG: midea
    MIDEA.MASK_RATIO: [0.3, 0.5, 0.7]
