"""Checking the points that an MLflow run already holds against a journal that a resume may have cut."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow.entities import Metric

#: These measure the machine, so no resume repeats them. The values first sent stay.
TIMINGS = ("perf/", "time/")


class HeldPoints:
    """Is shown the journal's points in order. MLflow cannot delete a point, so each must be confirmed."""

    def __init__(self, curves: Mapping[str, Iterable["Metric"]]) -> None:
        self._waiting = {
            key: deque(sorted((x.step, x.value) for x in curve)) for key, curve in curves.items()
        }
        #: Whether the journal has another value for a held point, or has gone past it.
        self.contradicted = False

    @property
    def unconfirmed(self) -> bool:
        """Whether the run holds points that the journal has yet to reach."""
        return any(curve for key, curve in self._waiting.items() if not key.startswith(TIMINGS))

    def lacking(self, points: Iterable["Metric"]) -> list["Metric"]:
        """Those that the run does not hold."""
        return [point for point in points if not self._holds(point)]

    def _holds(self, point: "Metric") -> bool:
        curve, passed = self._waiting.get(point.key), []
        while curve and curve[0][0] <= point.step:
            passed.append(curve.popleft())
        if not point.key.startswith(TIMINGS):
            self.contradicted |= any(held != (point.step, point.value) for held in passed)
        return any(step == point.step for step, _ in passed)
