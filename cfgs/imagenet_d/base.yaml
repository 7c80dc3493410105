# Five domains in the order of Döbler et al., each shuffled by the seed.
CORRUPTION:
  DATASET: imagenet_d
  SHUFFLE: True
