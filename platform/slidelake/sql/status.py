"""What a lake holds."""

import pyarrow as pa
import pyarrow.compute as pc

from slidelake.sql.freshness import study_states
from slidelake.sql.session import Session
from slidelake.store.store import Store

_FAILURES = "SELECT cohort, slide, extractor, cause FROM failures ORDER BY ALL"
_STUDIES = "SELECT study, count(*) AS runs, max(time)::DATE AS latest FROM runs GROUP BY ALL ORDER BY ALL"


def status(store: Store) -> dict[str, pa.Table]:
    session = Session(store)
    studies, states = session.table(session.sql(_STUDIES)), study_states(store)
    state = pa.array([states.get(name) for name in studies["study"].to_pylist()], pa.string())
    return {
        "Cohorts": session.table(session.query("overview")),
        "Label tables": store["sheets"].read(["cohort", "source"], where=pc.field("kind") == "labels"),
        "Vectors": session.table(session.query("coverage")),
        "Failed slides": session.table(session.sql(_FAILURES)),
        "Studies": studies.append_column("state", state),
    }
