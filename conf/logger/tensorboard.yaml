_target_: launcher.runs.loggers.tensorboard:TensorBoard
log_dir: tensorboard
