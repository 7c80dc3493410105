# Source and guarded Keel, with and without source statistics, under each label shift, clean and shifted.
# Set DATA_DIR to class directories, and name a model.
# For real shifts, add: BENCHMARK domains CORRUPTION.TYPE first,second
BENCHMARK: folder
CORRUPTION.SITUATION: [shuffled, sorted, runs, long_tail, two_classes, one_class, varied_then_one]
CORRUPTION.TYPE: [[none], [gaussian_noise, defocus_blur, snow, contrast, jpeg_compression]]
CORRUPTION.SAMPLE: 400
TEST.BATCH_SIZE: 16
GRID:
  - CFG: source
  - {CFG: keel, GUARD.ENABLED: true, SOURCE.STATISTICS: [auto, none]}
