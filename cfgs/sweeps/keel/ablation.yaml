# Keel without each of its components. Set DATA_DIR to labelled images that you do not report on, and name a model.
# With few classes, add KEEL.CLASS_SHARES balanced, or centering and training will mostly be off.
BENCHMARK: folder
CORRUPTION.TYPE: [speckle_noise, gaussian_blur, spatter, saturate]
CORRUPTION.SKIP_EX: 400
CORRUPTION.NUM_EX: 300
GRID:
  - CFG: [source, keel]
  - {CFG: keel, KEEL.INPUT_ALIGNMENT_STRENGTH: 0}
  - {CFG: keel, KEEL.FEATURE_ALIGNMENT: false}  # for a model with batch norms
  - {CFG: keel, OPTIM.LR: 0}
  - {CFG: keel, KEEL.CENTRING: false}
  - {CFG: keel, KEEL.SHRINKAGE: 0}
  - {CFG: keel, KEEL.TEMPERATURE: 1}
  - {CFG: keel, KEEL.UNCERTAINTY_EXPONENT: 0, OPTIM.LR: 3e-5}  # about the uncertainty-scaled learning rate on the photos
  - {CFG: keel, KEEL.SOURCE_DECAY: 1}
