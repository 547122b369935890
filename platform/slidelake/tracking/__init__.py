"""Studies and their models in MLflow."""
