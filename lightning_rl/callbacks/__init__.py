"""Callbacks that every run may have. The run folder is the trainer's `default_root_dir`."""
