# The interpretations of MiDEA's Equation 4, and none. Set DATA_DIR to labelled images that you do not report on.
# The learning rate is ten times the paper's, so that four rounds show what a long stream does.
BENCHMARK: folder
CORRUPTION.TYPE: [speckle_noise, gaussian_blur, spatter, saturate]
CORRUPTION.SKIP_EX: 400
CORRUPTION.NUM_EX: 296
CORRUPTION.ROUNDS: 4
OPTIM.LR: 1e-4
MIDEA.RESTORE: 0
MIDEA.MAX_CLASS_IMBALANCE: 1
MIDEA.EMA_OTHER: 0.99
GRID:
  - CFG: source
  - {CFG: midea, MIDEA.MIM_WEIGHT: 0}
  - {CFG: midea, MIDEA.MIM_OVER: [head, channels], MIDEA.MASKED_POSITIONS: [true, false]}
