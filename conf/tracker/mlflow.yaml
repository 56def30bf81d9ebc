name: mlflow
project: exp # MLflow's experiment
url: null # of the tracking server; null is MLFLOW_TRACKING_URI, or else a database in the run's folder
