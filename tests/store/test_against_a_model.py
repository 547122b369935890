"""Any series of commands must leave the lake as it leaves a few dictionaries."""

import inspect
import random
from dataclasses import dataclass
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest

from slidelake.data.store.store import Store
from slidelake.data.store.user_tables import read_user_tables
from slidelake.errors import InputError
from slidelake.slides.synthetic import write_slide
from tests.store.filling import add_labels, fill, rows_of, vectors_of, write_h5

PATIENTS = [f"patient{number}" for number in range(5)]
SLIDES = [f"slide{number}" for number in range(5)]
NEIGHBOUR = "patient0_a"  # in another cohort, which nothing may touch


@dataclass
class Slide:
    patient: str
    mpp: float | None = None
    """Known once it has a file."""
    embedded_at: float | None = None
    imported: int | None = None


class Model:
    def __init__(self):
        self.slides = {}
        self.owners = {}  # of every slide that has not been purged, in order
        self.tables = {"patient": {}, "slide": {}}
        self.once_labelled = set()
        self.kept_out = set()

    def living(self):
        return {slide.patient for slide in self.slides.values()}

    def admit(self, assigned):
        """Returns the slides that were not skipped."""
        admitted = [name for name, patient in assigned.items() if not {name, patient} & self.kept_out]
        for name in admitted:
            self.slides.setdefault(name, Slide("")).patient = assigned[name]
            self.owners.setdefault(name, []).append(assigned[name])
        return admitted

    def slides_of(self, names):
        return {slide for slide, owners in self.owners.items() if owners and owners[-1] in names}

    def remove(self, names, own):
        for slide in own:
            self.slides.pop(slide, None)
        for name in names:
            self.tables["patient"].pop(name, None)

    def drop_slide_labels(self, own):
        self.tables["slide"] = {name: value for name, value in self.tables["slide"].items() if name not in own}

    def names_of(self, patient):
        names = {patient}
        for _ in PATIENTS:
            for other in set(PATIENTS) - self.living():
                heirs = {owners[-1] for owners in self.owners.values() if other in owners} - {other}
                if heirs and heirs <= names:
                    names.add(other)
        return names

    def purge(self, names, own):
        self.remove(names, own)
        self.drop_slide_labels(own)
        self.kept_out |= names | own
        self.owners = {
            slide: [name for name in owners if name not in names]
            for slide, owners in self.owners.items()
            if slide not in own
        }
        self.compact()

    def compact(self):
        for slide in self.slides.values():
            if slide.embedded_at != slide.mpp:
                slide.embedded_at = None
        self.once_labelled = set(self.tables["patient"])

    def labels(self, patient):
        grades = {self.tables["slide"].get(name) for name, slide in self.slides.items() if slide.patient == patient}
        grades -= {None}
        return self.tables["patient"].get(patient), min(grades) if len(grades) == 1 else None


class Commands:
    """Each acts on the lake and on the model."""

    def __init__(self, lake, folder):
        self.lake, self.folder, self.model = lake, folder, Model()
        self.store = fill(lake.uri, [NEIGHBOUR], cohort="other")
        add_labels(lake, folder, "patient,age,grade\npatient0,99,9\n", cohort="other")
        for number, name in enumerate(SLIDES):
            write_slide(folder / f"{name}.svs", np.random.default_rng(number).integers(0, 256, (64, 64, 3), np.uint8))

    def write(self, name, header, rows):
        (self.folder / name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
        return self.folder / name

    def add(self, assigned, mpp):
        """Known slides are renamed and rescaled."""
        rows = [(self.folder / f"{name}.svs", patient, mpp) for name, patient in assigned.items()]
        counts = self.lake.add_slides("c", self.write("slides.csv", "path,patient,mpp", rows), replace=True)
        for name in (admitted := self.model.admit(assigned)):
            self.model.slides[name].mpp = mpp
        assert counts.get("purged", 0) == len(assigned) - len(admitted)

    def embed(self):
        """As `embed` commits, with vectors that tell the scale."""
        contents = self.store.contents(self.store.extractor("e"))
        for row in self.store["slides"].read().to_pylist():
            if row["uri"] and ("c", name := row["slide"]) not in contents.current:
                rows = rows_of(name, vectors_of(f"{name} at {row['mpp']}"), revision=row["revision"])
                rows = rows.set_column(1, "patient", pa.repeat(row["patient"], len(rows)))
                contents.table.commit([contents.table.stage([rows])])
        for slide in self.model.slides.values():
            slide.embedded_at = slide.mpp

    def import_(self, assigned, version):
        files = [
            write_h5(self.folder / "in" / f"{name}.h5", features=vectors_of(f"{name} v{version}")) for name in assigned
        ]
        manifest = self.write("features.csv", "slide,patient", assigned.items())
        counts = self.lake.import_features("c", *files, extractor="f", manifest=manifest, replace=True)
        for name in (admitted := self.model.admit(assigned)):
            self.model.slides[name].imported = version
        assert counts.get("purged", 0) == len(assigned) - len(admitted)

    def rename(self, patient, new):
        for name, slide in list(self.model.slides.items()):
            if slide.patient == patient and slide.mpp:
                self.add({name: new}, slide.mpp)
            elif slide.patient == patient:
                self.import_({name: new}, slide.imported or 1)

    def relabel(self, table):
        key, rows = table
        header = "patient,age" if key == "patient" else "slide,grade"
        self.lake.add_labels("c", self.write(f"by-{key}.csv", header, rows.items()))
        if admitted := {name: value for name, value in rows.items() if name not in self.model.kept_out}:
            self.model.tables[key] = admitted
            self.model.once_labelled |= admitted.keys()

    def attempt(self, known, **what):
        """A name that is not known must be refused."""
        if known:
            self.lake.remove("c", **what)
        else:
            with pytest.raises(InputError, match="There is no"):
                self.lake.remove("c", **what)
        return known

    def remove_slide(self, slide, extractor):
        if self.attempt(slide in self.model.slides, slides=[slide], extractor=extractor):
            if extractor:
                self.model.slides[slide].embedded_at = None
            else:
                self.model.remove([], [slide])

    def remove_patient(self, patient):
        if self.attempt(patient in self.model.living() | self.model.tables["patient"].keys(), patients=[patient]):
            self.model.remove([patient], own := self.model.slides_of([patient]))
            self.model.drop_slide_labels(own)

    def compact(self):
        self.lake.compact(now=True)
        self.model.compact()
        assert self.lake.check() == []
        stored = lance.dataset(f"{self.lake.uri}/embeddings_e.lance").count_rows("patch = 0 AND cohort = 'c'")
        assert stored == sum(bool(slide.embedded_at) for slide in self.model.slides.values())

    def purge_patient(self, patient, one_person):
        known = self.model.kept_out.union(self.model.once_labelled, *self.model.owners.values())
        candidates = self.model.names_of(patient)
        names = candidates if one_person else {patient}
        if self.attempt(patient in known, patients=names, keep=candidates - names, purge=True):
            self.model.purge(names, self.model.slides_of(names))
            self.assert_no_trace()

    def purge_slide(self, slide):
        if slide in self.model.owners:
            self.lake.remove("c", slides=[slide], purge=True)
            self.model.purge(set(), {slide})
            self.assert_no_trace()

    def assert_no_trace(self):
        content = b"".join(file.read_bytes() for file in Path(self.lake.uri).rglob("*") if file.is_file())
        assert [name for name in self.model.kept_out - {"patient0"} if name.encode() in content] == []
        for slide in self.model.kept_out.intersection(SLIDES):
            for made in ("at 0.25", "at 0.5", "v1", "v2", "v3"):
                assert vectors_of(f"{slide} {made}")[0].tobytes() not in content
        assert self.lake.check() == []

    def readmit(self):
        if self.model.kept_out:
            self.lake.readmit("c")
            self.model.kept_out = set()

    def assert_same_vectors(self):
        expected = {("other", "patient0", NEIGHBOUR, "e"): vectors_of(NEIGHBOUR)}
        for name, slide in self.model.slides.items():
            if slide.mpp and slide.embedded_at == slide.mpp:
                expected["c", slide.patient, name, "e"] = vectors_of(f"{name} at {slide.mpp}")
            if slide.imported:
                expected["c", slide.patient, name, "f"] = vectors_of(f"{name} v{slide.imported}")
        query = "SELECT cohort, patient, slide, extractor, list(embedding ORDER BY patch) FROM ({}) GROUP BY ALL"
        found = self.lake.sql(query.format("FROM embeddings_e UNION ALL FROM embeddings_f")).fetchall()
        assert {row[:4] for row in found} == expected.keys()
        for row in found:
            np.testing.assert_array_equal(row[4], expected[row[:4]])

    def assert_same_slides_and_labels(self):
        expected = {("other", NEIGHBOUR, "patient0", 99, 9)}
        for name, slide in self.model.slides.items():
            expected.add(("c", name, slide.patient, *self.model.labels(slide.patient)))
        query = "SELECT cohort, slide, patient, age, grade FROM slides LEFT JOIN labels USING (cohort, patient)"
        assert sorted(self.lake.sql(query).fetchall()) == sorted(expected)
        tables = [table for table in read_user_tables(Store(self.lake.uri), "labels") if table.cohort == "c"]
        stored = {name for table in tables for name in table.rows.column(0).to_pylist()}
        assert stored == self.model.tables["patient"].keys() | self.model.tables["slide"].keys()


ROUND = ["add", "embed", "import_", "relabel", "rename"] * 2
ROUND += ["remove_slide", "remove_patient", "compact", "purge_patient", "purge_slide", "readmit"]


def draw_arguments(chance):
    """A value for every parameter that a command has."""
    key, names = chance.choice([("patient", PATIENTS), ("slide", SLIDES)])
    return {
        "assigned": {slide: chance.choice(PATIENTS) for slide in chance.sample(SLIDES, chance.randint(1, 3))},
        "table": (key, {name: chance.randint(1, 3) for name in chance.sample(names, 4)}),
        "mpp": chance.choice([0.25, 0.5]),
        "version": chance.randint(1, 3),
        "extractor": chance.choice([None, None, "e"]),
        "slide": chance.choice(SLIDES),
        "patient": chance.choice(PATIENTS),
        "new": chance.choice(PATIENTS),
        "one_person": chance.random() < 0.5,
    }


@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 2), *(pytest.param(seed, 5, marks=pytest.mark.long) for seed in range(1, 13))]
)
def test_the_lake_agrees_with_the_model(lake, tmp_path, seed, rounds):
    """Every round has every command, in a new order."""
    chance, commands = random.Random(seed), Commands(lake, tmp_path)
    commands.import_(dict(zip(SLIDES, PATIENTS, strict=True)), 1)
    for name in (name for _ in range(rounds) for name in chance.sample(ROUND, len(ROUND))):
        command, drawn = getattr(commands, name), draw_arguments(chance)
        arguments = {parameter: drawn[parameter] for parameter in inspect.signature(command).parameters}
        print(name, arguments)  # pytest shows the series if it fails
        command(**arguments)
        commands.assert_same_vectors()
        commands.assert_same_slides_and_labels()
