# MLflow. `MLFLOW_TRACKING_URI` and its other variables apply. It has no groups, so a sweep's runs get the tag `group`.
name: mlflow
project: exp
url: null
