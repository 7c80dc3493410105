_BASE_: folder/base
MODEL:
  ADAPTATION: batclip
  ARCH: laion/CLIP-ViT-B-32-laion2B-s34B-b79K
TEST:
  BATCH_SIZE: 64
