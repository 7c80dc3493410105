# Cityscapes to ACDC: the 400 training frames of each condition, three times over, one frame per step.
# The checkpoint and the data are for non-commercial use, and the data needs a registration.
MODEL:
  ARCH: nvidia/segformer-b5-finetuned-cityscapes-1024-1024
  IMAGE_SIZE: 960x540
CORRUPTION:
  DATASET: acdc
  TYPE: [fog, night, rain, snow]
  ROUNDS: 3
TEST:
  BATCH_SIZE: 1
