"""The path by which the configs of stored runs name this logger."""

from launcher.runs.loggers.tensorboard import TensorBoard as TensorBoard
