# The protocol of ViDA, ADMA and MiDEA: all 10,000 images under 15 corruptions at severity 5, at 384 pixels.
# Set MODEL.CKPT_PATH. The papers' .t7 file gets their preprocessing; a file from `tta-bench fit` brings its
# own architecture and preprocessing.
MODEL:
  ARCH: vit_base_patch16_384.augreg_in21k_ft_in1k
CORRUPTION:
  DATASET: cifar10_c
