"""Acting in a batch of environments, in this process or in runners."""
