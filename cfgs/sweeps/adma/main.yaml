# Continual-MAE's Tables 3 and 7. For Tables 1 and 2: BENCHMARK cifar10_c MODEL.CKPT_PATH ..., and cifar100_c.
BENCHMARK: imagenet_c
CFG: [source, pseudo_label, tent, cotta, vdp, vida, adma, adma_released]
