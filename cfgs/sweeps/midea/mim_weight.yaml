# MiDEA's Table 4c: λ.
BENCHMARK: imagenet_c
GRID:
  - CFG: source
  - CFG: midea
    MIDEA.MIM_WEIGHT: [0, 3, 6, 9]
