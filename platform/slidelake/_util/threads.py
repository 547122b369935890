"""Overlapping one stage of work with the next."""

import queue
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def ahead(items: Iterator[T], *, depth: int) -> Iterator[T]:
    """Run an iterator in a thread of its own, up to `depth` items ahead."""
    ready: queue.Queue[Any] = queue.Queue(depth)
    abandoned, end = threading.Event(), object()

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
