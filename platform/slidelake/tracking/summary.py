"""What may be said of a run outside the lake: its design and its counts.

Each key is chosen by name, so that what is added to a run's record later stays in the lake. SQL stays there too,
because a query may list patients.
"""

from collections.abc import Mapping, Sized
from typing import Any

from slidelake.data.store.run_record import RunRecord
from slidelake.data.store.runs import Run
from slidelake.reports.outline import outlines

_OF_RUN = ("code_version", "snapshot", "main_metric", "fits")
_OF_STUDY = (
    *("name", "task", "grid", "exclude", "seeds", "final", "resamples"),
    *("folds", "split", "group_by", "validation_share", "ids_are_local"),
)
_OF_POPULATION = ("task", "notes", "extractors", "distributions", "best", "configurations")


def run_summary(run: Run) -> dict[str, Any]:
    """Return the content of `run.json`, which is logged beside the model."""
    return {
        "run": run.id,
        "study": _only(run.record["study"], _OF_STUDY),
        **_only(run.record, _OF_RUN),
        "populations": {name: _population(run.record, name) for name in run.record["populations"]},
    }


def _population(record: RunRecord, population: str) -> dict[str, Any]:
    described = record["populations"][population]
    queries = outlines(record, population)
    patient_sets = {
        name: _only(patient_set, ("patients", "targets"))
        | queries[name]._asdict()
        | {"left_out": _counts(patient_set["left_out"])}
        for name, patient_set in described["rolls"].items()
    }
    splits = [
        _only(split, ("seed", "fold")) | _counts(_only(split, ("train", "validation", "test")))
        for split in described["splits"]
    ]
    return _only(described, _OF_POPULATION) | {"rolls": patient_sets, "splits": splits}


def _only(values: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: values[key] for key in keys}


def _counts(lists: Mapping[str, Sized]) -> dict[str, int]:
    return {key: len(patients) for key, patients in lists.items()}
