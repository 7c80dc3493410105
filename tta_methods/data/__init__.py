"""Images, labels and data sets. This package does not import torch, so that workers start quickly."""
