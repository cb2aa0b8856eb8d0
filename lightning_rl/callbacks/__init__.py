"""Callbacks schedule and observe. The run folder is the trainer's `default_root_dir`."""
