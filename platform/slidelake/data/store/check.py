"""Reading all of a lake, to find what is damaged or does not belong together."""

from collections import Counter
from collections.abc import Iterator

import lance
import numpy as np

from slidelake._util import remote
from slidelake._util.iteration import grouped
from slidelake.data.store import history
from slidelake.data.store.purged import Purged
from slidelake.data.store.runs import read_runs
from slidelake.data.store.schemas import TABLES, USER_TABLES
from slidelake.data.store.slide_index import Entry, is_intact
from slidelake.data.store.store import Contents, Store, StoredExtractor, describe_unlisted
from slidelake.data.store.table import Table, cause_of
from slidelake.data.store.user_tables import decode, labelled_patients
from slidelake.errors import SlidelakeError, counted, some


def check(store: Store) -> list[str]:
    """Read everything that is stored, and say what is wrong with it."""
    problems = [problem for name in TABLES for problem in _check_table(store[name])]
    if problems:
        return problems
    slides = Counter(zip(*store["slides"].read(["cohort", "slide"]).to_pydict().values(), strict=True))
    problems += [f"{slide} is in {cohort} {count} times." for (cohort, slide), count in slides.items() if count > 1]
    problems += map(describe_unlisted, store.unlisted_tables())
    stored: list[Entry] = []
    for extractor in store.extractors().values():
        problems += _check_table(store.vectors(extractor))
        try:
            if store.vectors(extractor).open() is None:
                problems.append(f"{extractor.name}: its table is missing. Restore it, or embed again.")
            else:
                contents = store.contents(extractor)
                stored += contents.stale.values()
                found = [*_check_vectors(contents), *_check_orphans(store, extractor)]
                problems += [f"{extractor.name}: {problem}" for problem in found]
        except (OSError, ValueError) as error:
            _require_reach(error)
            problems.append(f"{extractor.name}: its slides cannot be listed. Restore it, or remove the extractor.")
    return problems + list(_check_purged(store, stored))


def _check_purged(store: Store, stored: list[Entry]) -> Iterator[str]:
    """Look for purged patients and slides, whom a backup of one table can bring back."""
    if not store["purged"].read(["digest"]).num_rows:
        return
    slides: list[Entry | history.SlideState] = [*stored, *history.current_slides(store), *history.former_slides(store)]
    named = {(slide.cohort, slide.patient) for slide in slides} | labelled_patients(store)
    for run in read_runs(store):
        named.update((cohort, patient) for cohort, patient in run.record["patients"])
    for cohort in sorted({cohort for cohort, _ in named}):
        purged = Purged(store, cohort)
        found = {("patient", name) for own, name in named if own == cohort and name}
        found |= {("slide", slide.slide) for slide in slides if slide.cohort == cohort}
        if back := sorted(" ".join(name) for name in found if purged.has_exactly(name)):
            yield (
                f"{cohort} still holds what was purged ({some(back)}), as if the purge was interrupted or a table "
                "is older. Purge it again, or readmit it."
            )


def _require_reach(error: Exception) -> None:
    """Stop if the data could not be fetched. That is not damage, and the remedies for damage would lose it."""
    if remote.is_out_of_reach(error):
        raise SlidelakeError(
            f"The check was not finished: {cause_of(error)}. Check the connection and permissions, and run it again."
        ) from None


def _check_table(table: Table) -> Iterator[str]:
    try:
        if (dataset := table.open()) is not None:
            table.reading(lambda: _read_whole(table.name, dataset))
    except (OSError, ValueError) as error:
        _require_reach(error)
        cause = cause_of(error).removeprefix(f"{table.uri} cannot be read: ")
        yield f"{table.uri} is damaged ({cause}). Restore it from a backup."


def _read_whole(name: str, dataset: lance.LanceDataset) -> None:
    for version in {dataset.version, *(tag["version"] for tag in dataset.tags.list().values())}:
        dataset.checkout_version(version).validate()
    if name in TABLES:  # vectors are read slide by slide
        for batch in dataset.to_batches(batch_size=16 if name == "fits" else None):
            for row in batch.to_pylist() if name == USER_TABLES else ():
                decode(row)


def _check_vectors(contents: Contents) -> Iterator[str]:
    entries = [*contents.current.values(), *contents.stale.values()]
    if (rows := contents.dataset.count_rows()) != (expected := sum(entry.patches for entry in entries)):
        yield f"it has {rows:,} rows, but its slides have {expected:,} patches. Remove the extractor and embed again."
    for entry in entries:
        if fault := _fault(contents, entry):
            yield f"the vectors of {entry.slide} in {entry.cohort} {fault}. Remove them, and embed or import again."


def _check_orphans(store: Store, extractor: StoredExtractor) -> Iterator[str]:
    if moved := store.reassigned(store.contents(extractor), imported=extractor.imported):
        examples = (f"{entry.slide} is {patient}'s, and not {entry.patient}'s" for entry, patient in moved.items())
        yield (
            f"the vectors of {counted(len(moved), 'slide')} are unseen, as the slides table gives another patient "
            f"({some(examples, 3)}). If the table is right, run compact; if it is older, give the patients again."
        )
    listed = {(state.cohort, state.slide) for state in history.current_slides(store)}
    orphans = history.unused_vectors(store, extractor).orphans
    groups = grouped(((entry.cohort, entry.key in listed), entry.slide) for entry in orphans)
    for (cohort, is_listed), slides in groups.items():
        found = f"the vectors of {counted(len(slides), 'slide')} in {cohort} are orphans ({some(sorted(slides))})"
        if is_listed:
            yield (
                f"{found}: the slides table has another file or scale for them, as if it were older. "
                "Add the slides again as they were embedded to get the vectors back, or embed to replace them."
            )
        else:
            yield (
                f"{found}: the slides table does not list them, as if it were older. "
                "Run `slidelake recover` to get them back, or remove those slides."
            )


def _fault(contents: Contents, entry: Entry) -> str | None:
    try:
        rows = contents.table.slide(contents.dataset, entry)
    except (OSError, ValueError) as error:
        _require_reach(error)
        return "cannot be read"
    revisions = rows["revision"].unique().to_pylist()
    if revisions != [entry.revision] or not np.array_equal(rows["patch"], np.arange(entry.patches)):
        return "are not whole"
    return None if is_intact(contents.dataset, entry, rows) else "have changed since they were written"
