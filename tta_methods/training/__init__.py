"""Preprocessed clean labeled images, and fine-tuning on them."""
