# Needs no data set download: scikit-learn's handwritten digits, under five simple shifts.
# A pretrained ViT-Ti is fine-tuned once on 1,000 clean digits and saved in CKPT_DIR. The stream holds others.
MODEL:
  ARCH: vit_tiny_patch16_224.augreg_in21k_ft_in1k
  IMAGE_SIZE: 64
FIT:
  EPOCHS: 5
  LR: 3e-4
CORRUPTION:
  DATASET: digits
  TYPE: [haze, grain, mottle, salt, bars]
  SEVERITY: [4]
  NUM_EX: 300
TEST:
  BATCH_SIZE: 16
  WITH_SOURCE: True
  REPORT: True
