# Set MODEL.CKPT_PATH. Its name gives the source domain, and so the order of the other three.
CORRUPTION:
  DATASET: domainnet126
  SHUFFLE: True
TEST:
  BATCH_SIZE: 128
