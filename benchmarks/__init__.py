"""Speed and score benchmarks. Run each from the repository root as `python -m benchmarks.<name>`."""
