# PEA on three views of each image.
_BASE_: imagenet_c/pea
DESC: PEA+Aug
PEA:
  AUGMENT: True
