# Your images and label maps. Set DATA_DIR, CORRUPTION.TYPE, and MODEL.CKPT_PATH to a segmentation model.
CORRUPTION:
  DATASET: label_maps
TEST:
  BATCH_SIZE: 1
