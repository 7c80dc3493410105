# The protocol of ViDA, ADMA and MiDEA: RobustBench's 5,000 images under 15 corruptions at severity 5.
# This model on this data set gets the papers' preprocessing; any other gets its own (MODEL.PREPROCESSING).
MODEL:
  ARCH: vit_base_patch16_224.augreg_in21k_ft_in1k
CORRUPTION:
  DATASET: imagenet_c
