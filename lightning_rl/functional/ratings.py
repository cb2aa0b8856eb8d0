"""Elo ratings, on which a lead of 400 means odds of ten to one."""

from collections.abc import Sequence

#: No finite number of games gives a lead as large as this.
REACH = 10_000


def expected_score(lead: float) -> float:
    """Of a game, where a win counts 1 and a draw ½."""
    return 1 / (1 + 10 ** (-lead / 400))


def performance_rating(opponents: Sequence[float], scores: Sequence[float], games: int) -> float:
    """The rating that expects these mean scores from so many games against each of these ratings.

    One drawn game is added, spread over the opponents, or winning them all would have no finite rating.
    """
    from scipy.optimize import brentq

    count = len(opponents) * games
    score = (sum(scores) * games + 0.5) / (count + 1)

    def excess(rating: float) -> float:
        return sum(expected_score(rating - other) for other in opponents) / len(opponents) - score

    return float(brentq(excess, min(opponents) - REACH, max(opponents) + REACH))
