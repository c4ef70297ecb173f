"""Sending a run's records to TensorBoard, MLflow or the user's own logger."""
