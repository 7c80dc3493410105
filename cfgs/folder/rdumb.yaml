# ETA with a full reset every 1,000 batches.
_BASE_: folder/eta
DESC: RDumb
MODEL:
  RESET_AFTER_NUM_UPDATES: 1000
