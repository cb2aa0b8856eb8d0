"""What `check-env` tries on an environment."""
