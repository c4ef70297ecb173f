_target_: launcher.runs.loggers.mlflow:MLflow
tracking_uri: null
experiment: amp-launcher
run_name: null
