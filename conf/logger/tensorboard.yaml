_target_: launcher.runs.logger_tensorboard:TensorBoard
log_dir: tensorboard
