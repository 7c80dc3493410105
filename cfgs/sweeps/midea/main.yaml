# MiDEA's Tables 1 and 2. For its other columns: BENCHMARK cifar10_c MODEL.CKPT_PATH ..., and likewise cifar100_c.
BENCHMARK: imagenet_c
CFG: [source, pseudo_label, tent, cotta, vdp, vida, adma, versatile, midea_u, midea]
