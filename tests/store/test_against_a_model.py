"""Any series of commands must leave the lake as it leaves a few dictionaries."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import slidelake
from slidelake.demo.synthetic import write_slide
from slidelake.errors import InputError
from slidelake.store.sheets import read_sheets
from slidelake.store.store import Store
from tests.store.filling import add_labels, fill, rows_of, vectors_of, write_h5

PATIENTS = [f"patient{number}" for number in range(5)]
SLIDES = [f"slide{number}" for number in range(5)]
NEIGHBOUR = "patient0_a"  # in another cohort, which nothing may touch

patients, slides, values = st.sampled_from(PATIENTS), st.sampled_from(SLIDES), st.integers(1, 3)
assignments = st.dictionaries(slides, patients, min_size=1, max_size=4)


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


class Commands(RuleBasedStateMachine):
    def __init__(self, scans):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.folder, self.scans, self.model = Path(self.scratch.name), scans, Model()
        self.lake = slidelake.open(self.folder / "lake", ray=False)
        self.store = fill(self.lake.uri, [NEIGHBOUR], cohort="other")
        add_labels(self.lake, self.folder, "patient,age,grade\npatient0,99,9\n", cohort="other")

    def teardown(self):
        self.scratch.cleanup()

    def write(self, name, header, rows):
        (self.folder / name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
        return self.folder / name

    @initialize(added=assignments, imported=assignments)
    def start(self, added, imported):
        self.add(added, 0.5)
        self.embed()
        self.import_(imported, 1)
        self.relabel(("patient", dict.fromkeys(PATIENTS[:4], 1)))
        self.relabel(("slide", dict.fromkeys(SLIDES[:4], 1)))

    @rule(assigned=assignments, mpp=st.sampled_from([0.25, 0.5]))
    def add(self, assigned, mpp):
        """Known slides are renamed and rescaled."""
        rows = [(self.scans / f"{name}.svs", patient, mpp) for name, patient in assigned.items()]
        counts = self.lake.add_slides("c", self.write("slides.csv", "path,patient,mpp", rows), replace=True)
        for name in (admitted := self.model.admit(assigned)):
            self.model.slides[name].mpp = mpp
        assert counts.get("purged", 0) == len(assigned) - len(admitted)

    @rule()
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

    @rule(assigned=assignments, version=values)
    def import_(self, assigned, version):
        files = [
            write_h5(self.folder / "in" / f"{name}.h5", features=vectors_of(f"{name} v{version}")) for name in assigned
        ]
        manifest = self.write("features.csv", "slide,patient", assigned.items())
        counts = self.lake.import_features("c", *files, extractor="f", manifest=manifest, replace=True)
        for name in (admitted := self.model.admit(assigned)):
            self.model.slides[name].imported = version
        assert counts.get("purged", 0) == len(assigned) - len(admitted)

    @rule(old=patients, new=patients)
    def rename(self, old, new):
        for name, slide in list(self.model.slides.items()):
            if slide.patient == old and slide.mpp:
                self.add({name: new}, slide.mpp)
            elif slide.patient == old:
                self.import_({name: new}, slide.imported or 1)

    @rule(
        table=st.tuples(st.just("patient"), st.dictionaries(patients, values, min_size=1))
        | st.tuples(st.just("slide"), st.dictionaries(slides, values, min_size=1))
    )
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

    @rule(slide=slides, extractor=st.sampled_from([None, None, "e"]))
    def remove_slide(self, slide, extractor):
        if self.attempt(slide in self.model.slides, slides=[slide], extractor=extractor):
            if extractor:
                self.model.slides[slide].embedded_at = None
            else:
                self.model.remove([], [slide])

    @rule(patient=patients)
    def remove_patient(self, patient):
        if self.attempt(patient in self.model.living() | self.model.tables["patient"].keys(), patients=[patient]):
            self.model.remove([patient], own := self.model.slides_of([patient]))
            self.model.drop_slide_labels(own)

    @rule()
    def compact(self):
        self.lake.compact(now=True)
        self.model.compact()
        assert self.lake.check() == []
        stored = lance.dataset(f"{self.lake.uri}/embeddings_e.lance").count_rows("patch = 0 AND cohort = 'c'")
        assert stored == sum(bool(slide.embedded_at) for slide in self.model.slides.values())

    @rule(patient=patients)
    def purge_patient(self, patient):
        known = self.model.kept_out.union(self.model.once_labelled, *self.model.owners.values())
        if self.attempt(patient in known, patients=[patient], purge=True):
            names = self.model.names_of(patient)
            self.model.purge(names, self.model.slides_of(names))
            self.assert_no_trace()

    @rule(slide=slides)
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

    @rule()
    def readmit(self):
        if self.model.kept_out:
            self.lake.readmit("c")
            self.model.kept_out = set()

    @invariant()
    def has_the_models_vectors(self):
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

    @invariant()
    def has_the_models_slides_and_labels(self):
        expected = {("other", NEIGHBOUR, "patient0", 99, 9)}
        for name, slide in self.model.slides.items():
            expected.add(("c", name, slide.patient, *self.model.labels(slide.patient)))
        query = "SELECT cohort, slide, patient, age, grade FROM slides LEFT JOIN labels USING (cohort, patient)"
        assert sorted(self.lake.sql(query).fetchall()) == sorted(expected)
        sheets = [sheet for sheet in read_sheets(Store(self.lake.uri), "labels") if sheet.cohort == "c"]
        stored = {name for sheet in sheets for name in sheet.rows.column(0).to_pylist()}
        assert stored == self.model.tables["patient"].keys() | self.model.tables["slide"].keys()


@pytest.mark.parametrize(("lakes", "steps"), [(2, 14), pytest.param(20, 40, marks=pytest.mark.long)])
def test_the_lake_agrees_with_the_model(tmp_path, lakes, steps):
    for number, name in enumerate(SLIDES):
        write_slide(tmp_path / f"{name}.svs", np.random.default_rng(number).integers(0, 256, (64, 64, 3), np.uint8))
    effort = {"max_examples": lakes, "stateful_step_count": steps, "phases": [Phase.generate]}  # shrinking takes hours
    run_state_machine_as_test(
        functools.partial(Commands, tmp_path), settings=settings(**effort, suppress_health_check=list(HealthCheck))
    )
