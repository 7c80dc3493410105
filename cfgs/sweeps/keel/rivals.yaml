# Our main table, at a size that two CPU cores can run. Set DATA_DIR to the photos, run `tta-bench tune` on this,
# and then the sweep that it writes.
BENCHMARK: folder
MODEL.IMAGE_SIZE: 128
CORRUPTION.SEVERITY: 4
CORRUPTION.TYPE: [gaussian_noise, defocus_blur, snow, contrast, jpeg_compression]
CORRUPTION.NUM_EX: 400
CORRUPTION.SAMPLE: 150
RNG_SEED: [1, 2]
GRID:
  - CFG: [source, keel, midea, adma, roid, cmf, rem, m2a, scalar, deyo, eta]
  - {CFG: keel, SOURCE.STATISTICS: none}
TUNING:
  CORRUPTION.TYPE: [speckle_noise, gaussian_blur, spatter, saturate]
  CORRUPTION.SKIP_EX: 400
  CORRUPTION.NUM_EX: 192
  CORRUPTION.SAMPLE: -1
