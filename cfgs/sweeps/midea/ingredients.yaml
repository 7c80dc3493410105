# MiDEA's Table 3, at the rate in its caption: two views, then the dual-rate EMA, then the masked loss.
# The paper gives no EMA for the first row. Its errors are closest to Table 4b's for a single rate of 0.999.
BENCHMARK: imagenet_c
OPTIM.LR: 1e-5
GRID:
  - CFG: source
  - {CFG: midea_u, MIDEA.MIM_WEIGHT: 0, MIDEA.DUAL_EMA: false, MIDEA.EMA_OTHER: 0.999}
  - {CFG: midea_u, MIDEA.MIM_WEIGHT: 0}
  - CFG: midea_u
