"""The loop that every algorithm shares."""
