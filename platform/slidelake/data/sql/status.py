"""What a lake holds, and whether its studies' results still describe it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from slidelake._util.settings import digest
from slidelake.data.sql.bag_rows import patients_table
from slidelake.data.sql.failure import sql_errors
from slidelake.data.sql.session import Session
from slidelake.data.sql.syntax import literal, quoted
from slidelake.data.store.run_record import StudyRecord
from slidelake.data.store.runs import FIRST_SCORING, Run, read_runs
from slidelake.data.store.schemas import FIRST_FILTER, USER_TABLES
from slidelake.data.store.store import Store
from slidelake.errors import InputError

_FAILURES = "SELECT cohort, slide, extractor, cause FROM failures ORDER BY ALL"
_STUDIES = "SELECT study, count(*) AS runs, max(time)::DATE AS latest FROM runs GROUP BY ALL ORDER BY ALL"


def status(store: Store) -> dict[str, pa.Table]:
    """Return the tables that `slidelake status` shows, by title."""
    session = Session(store)
    studies = session.table(session.sql(_STUDIES))
    states = study_states(store)
    state = pa.array([states.get(name) for name in studies["study"].to_pylist()], pa.string())
    return {
        "Cohorts": session.table(session.query("overview")),
        "Label tables": store[USER_TABLES].read(["cohort", "source"], where=pc.field("kind") == "labels"),
        "Vectors": session.table(session.query("coverage")),
        "Failed slides": session.table(session.sql(_FAILURES)),
        "Studies": studies.append_column("state", state),
    }


UP_TO_DATE = "up to date"
_READS_VECTORS = re.compile(r"\b(embeddings_|means_|nearest\s*\()", re.IGNORECASE)


def study_inputs(session: Session, study: StudyRecord) -> dict[str, str]:
    """Return digests of the labels, slides and vectors that a study reads."""
    results = [_used_values(session, sql, study) for sql in _queries(study)]
    patients = {(row["cohort"], row["patient"]) for rows in results for row in rows}
    session.add("studied_patients", patients_table(list(patients)))
    groups = []
    if column := study["group_by"]:
        for relation in ("labels", "slides"):
            with suppress(InputError):  # it has no such column
                groups += _of_patients(session, f"SELECT cohort, patient, {quoted(column)}::TEXT FROM {relation}")

    chosen = f"({study['slides']}\n)::BOOLEAN"  # where it is NULL, an external cohort's slides may still be used
    usable = f"FROM slides WHERE excluded IS NULL AND {chosen} IS NOT false"
    slides = _of_patients(session, f"SELECT cohort, patient, slide, {chosen} AS chosen {usable}")
    extractors = ", ".join(literal(str(name)) for name in study["grid"]["extractor"])
    vectors = _of_patients(
        session,
        f"""SELECT cohort, patient, slide, extractor, revision, filter_version
        FROM embedded SEMI JOIN ({usable}) USING (cohort, slide) WHERE extractor IN ({extractors})""",
    )
    for row in vectors:
        if row["filter_version"] in (None, FIRST_FILTER):  # earlier runs recorded their digests without it
            del row["filter_version"]
    return {"labels": digest(results, groups), "slides": digest(slides), "vectors": digest(vectors)}


def _used_values(session: Session, sql: str, study: StudyRecord) -> list[dict[str, Any]]:
    """Read those of a query's columns that affect the study."""
    result = session.sql(sql)
    optional = {"target", "time", "event", str(study["split"]).lower(), str(study["group_by"]).lower()}
    names = sorted({"cohort", "patient"} | (optional & {name.lower() for name in result.columns}))
    with sql_errors():
        used = result.select(", ".join(f"{quoted(name)}::TEXT AS {quoted(name)}" for name in names))
    return session.table(used.distinct().order(", ".join(map(quoted, names)))).to_pylist()


def _of_patients(session: Session, sql: str) -> list[dict[str, Any]]:
    own = f"SELECT DISTINCT * FROM ({sql}) SEMI JOIN studied_patients USING (cohort, patient) ORDER BY ALL"
    return session.table(session.sql(own)).to_pylist()


def study_states(store: Store) -> dict[str, str]:
    """Say in a few words whether each study's latest run is up to date."""
    session = Session(store)
    latest = {run.study: run for run in read_runs(store)}
    return {study: _state(store, session, run) for study, run in latest.items()}


def _state(store: Store, session: Session, run: Run) -> str:
    study = run.record["study"]
    unchanged = UP_TO_DATE if "scoring" in run.record else f"out of date: its metrics were {FIRST_SCORING}"
    if any(_READS_VECTORS.search(sql) for sql in [*_queries(study), study["slides"]]):  # which may take hours
        now, then = (_data_versions(snapshot) for snapshot in (store.snapshot(), run.record["snapshot"]))
        return unchanged if now == then else "unknown: its queries read vectors, and the lake has changed"
    try:
        inputs = study_inputs(session, study)
    except InputError:
        return "out of date: its queries now fail"
    try:  # runs of format 1 recorded none
        recorded = run.record.get("inputs") or study_inputs(Session(store.kept(run.record["snapshot"])), study)
    except InputError:
        return "unknown: its snapshot can no longer be read"
    changed = [name for name, value in inputs.items() if value != recorded[name]]
    return f"out of date: {', '.join(changed)} changed" if changed else unchanged


def _queries(study: StudyRecord) -> list[str]:
    own = [study["patients"]] if isinstance(study["patients"], str) else study["patients"].values()
    return [*own, *study["external"].values()]


def _data_versions(snapshot: Mapping[str, int]) -> dict[str, int]:
    data = ("slides", USER_TABLES, "embeddings_")
    return {name: version for name, version in snapshot.items() if name.startswith(data)}
