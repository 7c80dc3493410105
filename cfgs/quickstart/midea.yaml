# MiDEA with all three components, compared with Source and Keel. Its learning rate and shift are tuned,
# on other digits than this stream's, with other fitted models.
_BASE_: quickstart/base
MODEL:
  ADAPTATION: midea
TEST:
  COMPARE_WITH: [quickstart/keel]
MIDEA:
  LR_PER_IMAGE: 4.5e-5  # paper: 1.25e-6; this stream is 50 times shorter
  SHIFT: 0.07  # paper: 1/7, which would push strokes out of the frame
