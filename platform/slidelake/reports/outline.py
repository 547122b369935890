"""What a study's queries were about, for readers outside the lake. The SQL stays there, since it may list patients."""

from collections import Counter
from typing import NamedTuple

from slidelake.data.sql.syntax import columns_in, parse, walk
from slidelake.data.store.run_record import RunRecord

_TARGETS = {"target", "time", "event"}


class Outline(NamedTuple):
    """The cohorts and columns that one query reads."""

    cohorts: dict[str, int]  # how many of the patients each gives
    target_columns: list[str]
    other_columns: list[str]


def outlines(record: RunRecord, population: str) -> dict[str, Outline]:
    """Outline a population's training query, as `test`, and each external set's."""
    study = record["study"]
    described = record["populations"][population]
    training = study["patients"] if isinstance(study["patients"], str) else study["patients"][population]
    queries = {"test": training, **study["external"]}
    hidden = {"cohort", "patient", *(name.casefold() for _, name in record["patients"])}  # a column may be a patient's
    found = {}
    start = 0
    for split, patient_set in described["rolls"].items():
        patients = described["patients"][start : start + patient_set["patients"]]
        start += len(patients)
        found[split] = Outline(dict(Counter(cohort for cohort, _ in patients)), *_columns(queries[split], hidden))
    return found


def _columns(sql: str, hidden: set[str]) -> tuple[list[str], list[str]]:
    try:
        tree = parse(sql)
    except RecursionError:  # a sum of hundreds of genes, for example
        return [], []
    selected = [item for node in walk(tree) for item in node.get("select_list", ())]
    targets = [item for item in selected if (item["alias"] or "".join(columns_in(item))).casefold() in _TARGETS]
    of_targets = _distinct(columns_in(targets), hidden)
    return of_targets, _distinct(columns_in(tree), hidden | {name.casefold() for name in of_targets})


def _distinct(columns: list[str], but: set[str]) -> list[str]:
    return list({name.casefold(): name for name in columns if name.casefold() not in but}.values())
