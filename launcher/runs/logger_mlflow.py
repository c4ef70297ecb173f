"""The path by which the configs of stored runs name this logger."""

from launcher.runs.loggers.mlflow import MLflow as MLflow
