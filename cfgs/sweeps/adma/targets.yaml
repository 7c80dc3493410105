# Continual-MAE's Table 6. The paper gives no details of the targets other than HOG, so these are our interpretations.
BENCHMARK: imagenet_c
ADMA.TARGET_MODEL: vit_base_patch16_clip_224.openai  # read by `frozen` alone
GRID:
  - CFG: source
  - CFG: adma
    ADMA.TARGET: [hog, rgb, sobel, laplacian, sift, orb, teacher, frozen]
