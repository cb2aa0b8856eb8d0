"""What leaves a finished run: policies as files that run without this package, and results for MLflow."""
