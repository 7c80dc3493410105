# MiDEA-U: one rate and one pair of EMA rates for all data sets.
# The paper gives that rate as 1e-5 (section 4.1, Table 3) and as 3e-5 (Appendix D). This is the first,
# which on ImageNet-C equals the tuned setting.
_BASE_: imagenet_c/midea
DESC: MiDEA-U
