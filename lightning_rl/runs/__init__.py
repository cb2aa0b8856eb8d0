"""What a run leaves behind: its folder, its metrics and their copy in MLflow. Nothing here imports torch."""
