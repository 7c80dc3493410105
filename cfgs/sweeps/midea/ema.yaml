# MiDEA's Table 4b: single rates against the dual one. Its dual row repeats Table 3's, which has no masked loss.
# It prints that row's rates as (0.99, 0.999), and Table 3 as (0.9, 0.99), so both are here.
BENCHMARK: imagenet_c
MIDEA.MIM_WEIGHT: 0
OPTIM.LR: 1e-5
GRID:
  - CFG: source
  - CFG: midea_u
    MIDEA.DUAL_EMA: false
    MIDEA.EMA_OTHER: [0.999, 0.997, 0.995, 0.993, 0.99]
  - CFG: midea_u
  - CFG: midea_u
    MIDEA.EMA_ATTENTION: 0.99
    MIDEA.EMA_OTHER: 0.999
