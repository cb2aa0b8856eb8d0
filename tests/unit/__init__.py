"""One part at a time, in seconds."""
