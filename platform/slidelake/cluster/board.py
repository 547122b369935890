"""Sharing a study's work among training workers. It holds only numbers, so its process starts at once."""

from collections import Counter
from typing import Any, NamedTuple


class Ticket(NamedTuple):
    number: int
    source: int
    cost: float
    first: bool = False
    """Everything else waits for it."""


WAIT = -1


class Board:
    def __init__(self, tickets: list[Ticket]) -> None:
        self._open = sorted(tickets, key=lambda ticket: -ticket.cost)
        self._held: dict[int, Ticket] = {}
        self._news: list[Any] = []

    def take(self, worker: int) -> int | None:
        """The worker's next ticket, which also says that its last is done: the longest that needs no new bags."""
        last = self._held.pop(worker, None)
        choices = [ticket for ticket in self._open if ticket.first]
        if not choices and any(ticket.first for ticket in self._held.values()):
            return WAIT
        if not (choices := choices or self._open):
            return None
        left, crowd = Counter[int](), Counter(ticket.source for ticket in self._held.values())
        for ticket in choices:
            left[ticket.source] += ticket.cost  # type: ignore[assignment]
        loaded = last is not None and not last.first and last.source in left
        source = last.source if last and loaded else max(left, key=lambda it: left[it] / (1 + crowd[it]))
        self._held[worker] = ticket = next(ticket for ticket in choices if ticket.source == source)
        self._open.remove(ticket)
        return ticket.number

    def post(self, news: Any) -> None:
        self._news.append(news)

    def news(self) -> list[Any]:
        news, self._news = self._news, []
        return news
