_target_: launcher.runs.logger_mlflow:MLflow
tracking_uri: null
experiment: amp-launcher
run_name: null
