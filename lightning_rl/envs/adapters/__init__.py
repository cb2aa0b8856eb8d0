"""Each library's environments as an `EnvBatch`."""
