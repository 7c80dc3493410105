"""Deployment on unlabeled images: `Predictor`, the `adapt` command and model export."""
