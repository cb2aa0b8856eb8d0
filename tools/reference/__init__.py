"""The wholly generated pages of `docs/reference/`, one module each. Their text is the package's own help."""
