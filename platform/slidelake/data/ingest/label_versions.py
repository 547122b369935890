"""Whether a label table is a new version of one that the cohort has, and what it changes if so."""

from collections import Counter
from collections.abc import Mapping
from pathlib import PurePosixPath

from slidelake.data.store.identity import Patients
from slidelake.data.store.user_tables import StoredTable, row_patients
from slidelake.errors import counted, some


def choose_name(new: StoredTable, place: str, stored: Mapping[str, StoredTable], patients: Patients) -> str:
    """Return the name of a table's earlier version, or else its file's, with enough folders to be new."""
    folders = PurePosixPath(place).parts[1:-1]
    names = ["/".join([*folders[start:], new.source]) for start in range(len(folders), -1, -1)]
    namesakes = [stored[name] for name in names if name in stored]
    earlier = [old for old in namesakes if old.origin == new.origin]
    earlier += [old for old in namesakes if _is_version(new, old, patients)]
    if earlier:
        return earlier[0].source
    return next((name for name in names if name not in stored), f"/{names[-1]}")


def _is_version(new: StoredTable, old: StoredTable, patients: Patients) -> bool:
    """Return whether a file from elsewhere is the same table. Early lakes recorded no place, so it may grow."""
    if old.origin:
        return old.rows.equals(new.rows)
    has_columns = set(old.rows.column_names) <= set(new.rows.column_names)
    return has_columns and set(row_patients(old, patients)) <= set(row_patients(new, patients))


def describe_changes(old: StoredTable, new: StoredTable, patients: Patients) -> list[str]:
    """List how the new version of a table differs from the old, as phrases for a message."""
    before = _row_numbers(old, patients)
    after = _row_numbers(new, patients)
    old_columns, new_columns = (dict.fromkeys(table.rows.column_names[1:]) for table in (old, new))
    changed = []
    if shared := [key for key in after if key in before]:
        old_rows = old.rows.take([before[key] for key in shared])
        new_rows = new.rows.take([after[key] for key in shared])
        changed = [name for name in new_columns if name in old_columns and not old_rows[name].equals(new_rows[name])]
    parts = {
        ("row", "gone"): [patient for patient, _ in sorted(before.keys() - after.keys())],
        ("row", "added"): [patient for patient, _ in sorted(after.keys() - before.keys())],
        ("column", "gone"): [name for name in old_columns if name not in new_columns],
        ("column", "added"): [name for name in new_columns if name not in old_columns],
        ("column", "with other values"): changed,
    }
    changes = [
        f"{counted(len(names), noun)} {what} ({some(names, 3)})" for (noun, what), names in parts.items() if names
    ]
    if old.overrules != new.overrules:
        changes.append("it now overrules the others" if new.overrules else "it no longer overrules the others")
    return changes


def _row_numbers(table: StoredTable, patients: Patients) -> dict[tuple[str, int], int]:
    """Return each row's position, by its patient and by which of that patient's rows it is."""
    seen = Counter[str]()
    numbers = {}
    for index, (patient, identifier) in enumerate(zip(row_patients(table, patients), table.rows[0], strict=True)):
        name = patient or identifier.as_py()
        seen[name] += 1
        numbers[name, seen[name]] = index
    return numbers
