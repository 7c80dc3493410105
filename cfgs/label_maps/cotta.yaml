_BASE_: label_maps/base
MODEL:
  ADAPTATION: cotta
