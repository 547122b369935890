"""Sharing a study's work among training workers. This imports no PyTorch, so that its actor starts at once."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple


class WorkItem(NamedTuple):
    """A piece of work, and the digest of the bags that it reads. All other items wait for those that are `first`."""

    number: int
    source: str
    cost: float
    first: bool = False


WAIT = -1


class WorkQueue:
    """Hands work to the workers, and keeps their events for the driver."""

    def __init__(self, items: list[WorkItem]) -> None:
        self._open = sorted(items, key=lambda item: -item.cost)
        self._held: dict[int, WorkItem] = {}
        self._events: list[Any] = []

    def take(self, worker: int) -> int | None:
        """Mark the worker's last item as done, and give it the longest that needs no new bags, or `WAIT`, or None."""
        last = self._held.pop(worker, None)
        choices = [item for item in self._open if item.first]
        if not choices and any(item.first for item in self._held.values()):
            return WAIT
        if not (choices := choices or self._open):
            return None
        cost_left: defaultdict[str, float] = defaultdict(float)
        for item in choices:
            cost_left[item.source] += item.cost
        if last and not last.first and last.source in cost_left:
            source = last.source
        else:
            workers_on = Counter(item.source for item in self._held.values())
            source = max(cost_left, key=lambda source: cost_left[source] / (1 + workers_on[source]))
        self._held[worker] = item = next(item for item in choices if item.source == source)
        self._open.remove(item)
        return item.number

    def post(self, event: Any) -> None:
        """Keep an event for the driver."""
        self._events.append(event)

    def events(self) -> list[Any]:
        """Return the events since the last call."""
        events, self._events = self._events, []
        return events
