"""The two promises."""
