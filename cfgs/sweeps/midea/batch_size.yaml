# MiDEA's Table 6, with its rate for each batch size.
BENCHMARK: imagenet_c
GRID:
  - CFG: source
  - {CFG: midea, TEST.BATCH_SIZE: 1, OPTIM.LR: 1e-6}
  - {CFG: midea, TEST.BATCH_SIZE: 2, OPTIM.LR: 3e-6}
  - {CFG: midea, TEST.BATCH_SIZE: 4, OPTIM.LR: 6e-6}
  - {CFG: midea, TEST.BATCH_SIZE: 8, OPTIM.LR: 1e-5}
