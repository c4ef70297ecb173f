"""Sending a run's records to TensorBoard, MLflow, W&B or the user's own logger."""
