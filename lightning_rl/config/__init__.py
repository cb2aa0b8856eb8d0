"""Options: their schema, the registry of parts, presets, and merging. Nothing here imports torch."""
