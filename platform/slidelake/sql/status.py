"""What a lake holds."""

import pyarrow as pa
import pyarrow.compute as pc

from slidelake.sql.session import Session
from slidelake.store.store import Store

_FAILURES = "SELECT cohort, slide, extractor, cause FROM failures ORDER BY ALL"
_STUDIES = "SELECT study, count(*) AS runs, max(time)::DATE AS latest FROM runs GROUP BY ALL ORDER BY ALL"


def status(store: Store) -> dict[str, pa.Table]:
    session = Session(store)
    return {
        "Cohorts": session.table(session.query("overview")),
        "Label tables": store["sheets"].read(["cohort", "source"], where=pc.field("kind") == "labels"),
        "Vectors": session.table(session.query("coverage")),
        "Failed slides": session.table(session.sql(_FAILURES)),
        "Studies": session.table(session.sql(_STUDIES)),
    }
