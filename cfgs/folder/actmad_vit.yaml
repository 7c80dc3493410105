# Needs source statistics or source images: run `tta-bench calibrate`, or set SOURCE.DATA_DIR.
_BASE_: folder/base
MODEL:
  ADAPTATION: actmad_vit
TEST:
  BATCH_SIZE: 64
