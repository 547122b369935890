"""Grouping items, and making them ahead of their use."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

K = TypeVar("K")
T = TypeVar("T")


def grouped(pairs: Iterable[tuple[K, T]]) -> dict[K, list[T]]:
    """Collect the values of each key, in the order that they come."""
    groups: dict[K, list[T]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def ahead(items: Iterator[T], *, depth: int) -> Iterator[T]:
    """Run an iterator in a thread of its own, up to `depth` items ahead."""
    ready: queue.Queue[Any] = queue.Queue(depth)
    abandoned = threading.Event()
    end = object()

    def produce() -> None:
        try:
            for item in items:
                ready.put(item)
                if abandoned.is_set():
                    return
            ready.put(end)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=produce, daemon=True).start()
    try:
        while (item := ready.get()) is not end:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        abandoned.set()
        while not ready.empty():
            ready.get()
