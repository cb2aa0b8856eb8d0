"""A PettingZoo environment as one Gymnasium environment, whose observation and action cover all agents."""
