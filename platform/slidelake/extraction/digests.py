"""Recording the whole digests of embedded slides, which later tell a touched file from an edited one."""

import functools
import time
from typing import Self

from slidelake import remote
from slidelake.ingest.catalogue import SlideRow, change_slides
from slidelake.ingest.slide_files import enter_whole_digests
from slidelake.store.store import Store

_GAP_S = 300  # each record rewrites `slides`; without its digest, a slide is embedded again if it is touched


class DigestRecorder:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: dict[str, list[SlideRow]] = {}  # by cohort
        self._due = time.monotonic() + _GAP_S

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._record()

    def add(self, slide: SlideRow) -> None:
        self._waiting.setdefault(slide["cohort"], []).append(slide)
        if time.monotonic() >= self._due:
            self._record()

    def _record(self) -> None:
        while self._waiting:
            cohort, slides = self._waiting.popitem()
            edit = functools.partial(enter_whole_digests, read=slides)
            remote.patiently(functools.partial(change_slides, self._store, cohort, edit), self._store.root)
        self._due = time.monotonic() + _GAP_S
