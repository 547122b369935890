"""A process ends with status 0, however much of a query is left unread."""

import itertools
import os
import subprocess
import sys

import pytest

import slidelake
from slidelake.data.store.vectors import VectorTable
from tests.store.filling import add_labels, fill, vectors_of

# Enough threads to be in the middle of a scan at exit, even on a small machine.
PRELUDE = """import sys, duckdb, slidelake
connect = duckdb.connect
duckdb.connect = lambda config: connect(config=config | {"threads": 4})
lake = slidelake.open(sys.argv[1])
"""
COMMANDS = {
    "a limit": ["SELECT * FROM embeddings_e LIMIT 3"],
    "a limit on means": ["FROM means_e LIMIT 1", "--format", "json"],
    "a table that is cut": ["SELECT patch, embedding[1:4] FROM embeddings_e JOIN labels USING (cohort, patient)"],
    "exists": ["SELECT EXISTS (FROM embeddings_e WHERE embedding[1] > 0)"],
    "head": ["FROM embeddings_e", "--format", "csv"],
    "head of parquet": ["FROM embeddings_e", "--format", "parquet"],
}
SCRIPTS = {
    "a limit": "lake.sql('FROM embeddings_e LIMIT 3').fetchall()",
    "a notebook's preview": "print(last := lake.sql('FROM patches').preview())",
    "a reader that is kept": "reader = lake.sql('FROM embeddings_e').to_arrow_reader(10); reader.read_next_batch()",
    "a reader that is dropped": "lake.sql('FROM embeddings_e').to_arrow_reader(10).read_next_batch()",
    "a long search for more rows": """
rare = "FROM embeddings_e, range(100000) WHERE hash(embedding[1], range) % 1000000 = 0 OR patient = 'p0'"
reader = lake.sql(rare).select("patch").to_arrow_reader(10); reader.read_next_batch()""",
    "a reader that ends in an error": """
result = lake.sql("SELECT if(patient = 'p3', error('late'), slide), embedding FROM embeddings_e")
try: result.to_arrow_reader(10).read_all()
except (OSError, duckdb.Error) as error: kept = error""",
    "several readers": """
queries = ["FROM nearest('e', 'c', 'p0_a', 0) JOIN embeddings_e USING (patch)", "FROM means_e", "FROM patches, labels"]
readers = [lake.sql(query).to_arrow_reader(1) for query in queries]""",
}


def make_lake(folder, slides, patches, dim):
    vectors = vectors_of("any", patches, dim)
    fill(folder / "lake", {f"p{number}_a": vectors for number in range(slides)})
    add_labels(slidelake.open(folder / "lake"), folder, "patient,score\n" + "".join(f"p{n},1\n" for n in range(slides)))
    return str(folder / "lake")


def command_status(lake, name):
    """With its output read as `head` reads it, if that is its name."""
    command = [sys.executable, "-m", "slidelake", "--lake", lake, "sql", *COMMANDS[name]]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.read(100 if name.startswith("head") else 1)
            if name.startswith("head"):
                process.stdout.close()
            process.communicate(timeout=120)
            return process.returncode
        finally:
            process.kill()


def script_status(lake, name):
    return subprocess.run([sys.executable, "-c", PRELUDE + SCRIPTS[name], lake], timeout=120).returncode


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return make_lake(tmp_path_factory.mktemp("exit"), 60, 2000, 64)


@pytest.mark.parametrize(
    ("status", "name"),
    [(command_status, "a limit"), (command_status, "head"), (script_status, "a reader that is kept")],
)
def test_an_unfinished_query_exits_cleanly(small, status, name):
    assert status(small, name) == 0


def test_nothing_is_read_once_a_query_has_its_rows(small, monkeypatch):
    read, slides = VectorTable.slide, []
    monkeypatch.setattr(VectorTable, "slide", lambda *arguments: slides.append(arguments) or read(*arguments))
    slidelake.open(small).sql("FROM embeddings_e LIMIT 3").fetchall()
    assert 1 <= len(slides) <= os.cpu_count()


@pytest.mark.long
def test_so_do_200_of_them_on_a_larger_lake(tmp_path):
    lake = make_lake(tmp_path, 30, 4000, 768)
    kinds = [*((command_status, name) for name in COMMANDS), *((script_status, name) for name in SCRIPTS)]
    ended = [(name, status(lake, name)) for status, name in itertools.islice(itertools.cycle(kinds), 200)]
    assert [(name, status) for name, status in ended if status != 0] == []
