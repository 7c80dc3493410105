# Your clean images under 15 corruptions at severity 5. Set DATA_DIR to a directory of class directories.
# Unless those are named by ImageNet wnid, also set MODEL.CKPT_PATH to a file from `tta-bench fit`.
MODEL:
  ARCH: vit_small_patch16_224.augreg_in21k_ft_in1k
CORRUPTION:
  DATASET: folder
