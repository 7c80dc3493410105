# One domain, shuffled by the seed as Döbler et al. shuffle it.
CORRUPTION:
  DATASET: imagenet_k
  SHUFFLE: True
