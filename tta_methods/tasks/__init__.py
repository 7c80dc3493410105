"""Classification and segmentation: how each preprocesses images, reads labels and scores predictions."""
