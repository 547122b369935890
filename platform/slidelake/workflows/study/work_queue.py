"""Sharing a study's work among training workers. It holds only numbers, so its process starts at once."""

from collections import Counter
from typing import Any, NamedTuple


class WorkItem(NamedTuple):
    number: int
    source: int
    cost: float
    first: bool = False
    """Everything else waits for it."""


WAIT = -1


class WorkQueue:
    def __init__(self, items: list[WorkItem]) -> None:
        self._open = sorted(items, key=lambda item: -item.cost)
        self._held: dict[int, WorkItem] = {}
        self._events: list[Any] = []

    def take(self, worker: int) -> int | None:
        """The worker's next ticket, which also says that its last is done: the longest that needs no new bags."""
        last = self._held.pop(worker, None)
        choices = [item for item in self._open if item.first]
        if not choices and any(item.first for item in self._held.values()):
            return WAIT
        if not (choices := choices or self._open):
            return None
        left, crowd = Counter[int](), Counter(item.source for item in self._held.values())
        for item in choices:
            left[item.source] += item.cost  # type: ignore[assignment]
        loaded = last is not None and not last.first and last.source in left
        source = last.source if last and loaded else max(left, key=lambda it: left[it] / (1 + crowd[it]))
        self._held[worker] = item = next(item for item in choices if item.source == source)
        self._open.remove(item)
        return item.number

    def post(self, events: Any) -> None:
        self._events.append(events)

    def events(self) -> list[Any]:
        events, self._events = self._events, []
        return events
