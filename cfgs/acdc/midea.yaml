# MiDEA's paper does not segment, so this uses the segmentation preset.
_BASE_: acdc/base
MODEL:
  ADAPTATION: midea
