"""Playing and filming episodes, for callbacks and commands alike."""
