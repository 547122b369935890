"""Which worker takes which slide, and whose fault a crash is."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable

MOST_CRASHES = 3


class SlideQueue:
    """Hands out slides by number. Those that a worker held when it died are suspects, and are tried again alone."""

    def __init__(self, tasks: Iterable[int]) -> None:
        self._waiting = deque(tasks)
        self._suspects: deque[int] = deque()
        self._held: dict[Hashable, set[int]] = {}
        self._crashes: Counter[int] = Counter()

    def __len__(self) -> int:
        """Count the unfinished slides."""
        return len(self._waiting) + len(self._suspects) + sum(map(len, self._held.values()))

    def holds(self, worker: Hashable) -> bool:
        """Tell whether the worker has an unfinished slide."""
        return bool(self._held.get(worker))

    def take(self, worker: Hashable, *, idle: int = 0) -> int | None:
        """Give the worker a slide, if any. A busy one leaves suspects to others, and the last slides to `idle` ones."""
        held = self._held.setdefault(worker, set())
        if held and (self._suspects or len(self._waiting) <= idle or any(self._crashes[task] for task in held)):
            return None
        if not (source := self._suspects or self._waiting):
            return None
        held.add(task := source.popleft())
        return task

    def finish(self, worker: Hashable, task: int) -> None:
        """Note that the worker is done with a slide."""
        self._held[worker].remove(task)

    def lose(self, worker: Hashable, *, blame: int = 1) -> list[int]:
        """Take back a dead worker's slides, and return those that are given up."""
        held = sorted(self._held.pop(worker, ()))
        for task in held:
            self._crashes[task] += blame
        hopeless = [task for task in held if len(held) == 1 and self._crashes[task] >= MOST_CRASHES]
        self._suspects.extend(task for task in held if task not in hopeless)
        return hopeless
