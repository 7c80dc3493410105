# MiDEA-U: one learning rate and one pair of EMA decays for all data sets.
# The learning rate is that of Appendix D, which describes the published MiDEA-U runs. Section 4.1 and Table 3 give 1e-5.
_BASE_: cifar10_c/midea
DESC: MiDEA-U
MIDEA:
  LR_PER_IMAGE: 7.5e-6  # 3e-5 at batch 4
