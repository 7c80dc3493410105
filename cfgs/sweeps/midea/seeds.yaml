# MiDEA's Table 7. For Table 8: BENCHMARK cifar100_c MODEL.CKPT_PATH ...
BENCHMARK: imagenet_c
GRID:
  - CFG: source
  - CFG: midea
    RNG_SEED: [1, 2, 3, 4, 5]
