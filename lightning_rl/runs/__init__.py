"""What a run leaves behind: its folder, loading from it, and its copy in MLflow."""
