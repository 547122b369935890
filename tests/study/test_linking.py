"""Nobody is on both sides of a split: not under another name, nor by way of their group."""

import hashlib
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import slidelake
from slidelake.data.store.fingerprints import fingerprints
from slidelake.data.store.store import Store
from slidelake.data.store.vectors import VectorTable
from slidelake.errors import InputError
from tests.predict.cohort import new_slide, train, write_encoder
from tests.store.filling import fill, vectors_of
from tests.study.cohorts import add_cohort

HOME, AWAY = (f"SELECT cohort, patient, HRD AS target FROM labels WHERE cohort = '{name}'" for name in ("home", "away"))
STUDY = {"name": "s", "patients": HOME, "task": "regression", "grid": {"extractor": "a", "model": "linear"}}
STUDY |= {"folds": 2, "resamples": 100}
EXTERNAL = STUDY | {"external": {"away": AWAY}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linking")
    lake = slidelake.open(folder / "lake", ray=False)
    add_cohort(lake, folder, "home", count=16, extractors=("a", "b"))
    add_cohort(lake, folder, "away", count=6, extractors=("a", "b"), seed=1)
    train(lake, STUDY)
    lake.export_model("s", folder / "model")
    return folder


@pytest.fixture
def lake(folder, tmp_path):
    return slidelake.open(shutil.copytree(folder / "lake", tmp_path / "lake"), ray=False)


def copy_slide(lake, folder, slide, cohort, patient, *, extractors):
    """As another slide of `patient`, in float32 and without its coordinates."""
    for extractor in extractors:
        vectors = np.stack(pq.read_table(folder / "home" / extractor / f"{slide}.parquet")["embedding"].to_numpy())
        path = f"{lake.uri}-{patient} again.parquet"
        pq.write_table(
            pa.table({"embedding": list(vectors.astype(np.float32)), "patient": [patient] * len(vectors)}), path
        )
        lake.import_features(cohort, path, extractor=extractor)


def test_a_renamed_copy_is_refused_in_an_external_set(lake, folder):
    study = EXTERNAL | {"grid": {"extractor": ["a", "b"], "model": "linear"}, "ids_are_local": True}
    assert lake.dry_run(study).fits == 4
    copy_slide(lake, folder, "home-03", "away", "away-01", extractors=["b"])
    with pytest.raises(InputError, match=r"1 slide is in both s .*\n.* again of away-01 in away = home-03 of home-03"):
        train(lake, study)
    with pytest.raises(InputError, match="1 slide is in both"):  # it is the same person, even if the slide is not used
        lake.dry_run(study | {"slides": "slide NOT LIKE '% again'"})
    lake.exclude("away", "lake-away-01 again")
    assert lake.dry_run(study).fits == 4


def test_patients_with_the_same_content_share_a_fold(lake, folder, caplog):
    pairs = [(f"home-{number:02}", f"home-{number + 8:02}") for number in range(4)]
    for original, other in pairs:
        copy_slide(lake, folder, original, "home", other, extractors=["a"])
    run = train(lake, STUDY | {"seeds": [0, 1, 2]})
    described = run.record["populations"]["s"]
    names = [name for _, name in described["patients"]]
    for split in described["splits"]:
        sides = {names[number]: side for side in ("train", "validation", "test") for number in split[side]}
        assert all(sides[original] == sides[other] for original, other in pairs)
    assert "Copies of slides link 8 training patients. Linked patients share a fold" in described["notes"]
    assert "home-00 = home-08" in caplog.text


def test_a_group_cannot_be_in_both_training_and_an_external_set(lake):
    def study(hospital):
        external = AWAY.replace("HRD AS target", f"HRD AS target, {hospital} AS hospital")
        return STUDY | {"external": {"away": external}, "group_by": "hospital"}

    with pytest.raises(InputError, match=r"each hospital on one side, but s shares h0, h1.* with 6 patients of"):
        lake.dry_run(EXTERNAL | {"group_by": "hospital"})
    with pytest.raises(InputError, match="shares H2  with 1 patient of the external set away"):
        lake.dry_run(study("CASE WHEN patient = 'away-00' THEN 'H2 ' ELSE 'elsewhere' END"))
    with pytest.raises(InputError, match="shares h 2 with 1 patient of the external set away"):
        lake.dry_run(study("CASE WHEN patient = 'away-00' THEN 'h 2' ELSE 'elsewhere' END"))
    described = train(lake, study("CASE WHEN patient > 'away-01' THEN 'elsewhere' END")).record["populations"]["s"]
    assert described["rolls"]["away"]["patients"] == 6
    assert described["notes"] == [
        "No hospital is known for 2 patients of away, so it cannot be compared with the training patients'"
    ]


def test_copies_of_slide_files_are_refused_before_they_are_embedded(lake, tmp_path):
    for cohort in ("first", "second"):
        for number in range(2):
            new_slide(tmp_path / cohort / f"{cohort}{number}.svs", seed=number + (cohort == "second"))
        lake.add_slides(cohort, tmp_path / cohort)
    query = "SELECT cohort, patient, patient[-1]::INT AS target FROM slides WHERE cohort = "
    study = STUDY | {"patients": query + "'first'", "external": {"second": query + "'second'"}}
    study["extractors"] = {"tiny": {"encoder": str(write_encoder(tmp_path))}}
    with pytest.raises(InputError, match="second0 of second0 in second = first1 of first1 in first"):
        lake.dry_run(study | {"grid": {"extractor": "tiny"}})


@pytest.mark.parametrize("format", ["parquet", "clam", "trident"])
def test_a_model_knows_its_training_slides_after_export_under_other_names(lake, folder, tmp_path, format):
    for cohort in ("home", "away"):
        lake.export_features(cohort, tmp_path / "exported", extractor="a", format=format)
    (tmp_path / "new").mkdir()
    for slide, name in [("home-03", "x"), ("away-03", "y")]:
        (file,) = (tmp_path / "exported").glob(f"{slide}.*")
        file.rename(tmp_path / "new" / f"{name}{file.suffix}")
    scores = lake.predict(folder / "model", tmp_path / "new", patient_regex="[xy]")
    assert scores.select(["patient", "trained_on"]).to_pydict() == {"patient": ["x", "y"], "trained_on": [True, False]}


def test_a_model_knows_its_training_slides_after_they_have_left_the_lake(lake, folder, tmp_path):
    lake.remove(extractor="a")
    lake.export_model("s", tmp_path / "model")
    copy = shutil.copy(folder / "home" / "a" / "home-03.parquet", tmp_path / "renamed.parquet")
    assert lake.predict(tmp_path / "model", copy)["trained_on"].to_pylist() == [True]


def fingerprints_of(uri):
    store = Store(str(uri))
    found = fingerprints(store, "e", store.slides("c"))
    return {slide: own for (_, slide), own in found.items()}


def test_fingerprints_do_not_depend_on_how_slides_are_stored_and_read_few_vectors(tmp_path, monkeypatch):
    slides = {f"p{number}_a": vectors_of(str(number), patches) for number, patches in enumerate([1, 7, 8, 9, 300, 300])}
    fill(tmp_path / "apart", slides)
    store = fill(tmp_path / "together", {"gone_a": vectors_of("gone"), **dict(reversed(slides.items()))}, gathered=True)
    store.vectors(store.extractor("e")).commit(drop=[("c", "gone_a")])
    monkeypatch.setattr(VectorTable, "slide", lambda *_: pytest.fail("a slide was read whole"))
    apart = fingerprints_of(tmp_path / "apart")
    assert fingerprints_of(tmp_path / "together") == apart | {"gone_a": []}
    assert len({own[0] for own in apart.values()}) == len(slides)


def test_slides_that_share_only_blank_patches_are_not_copies(tmp_path):
    def padded(slide):
        return np.concatenate([vectors_of(slide, 3), np.zeros((97, 8), np.float16)])

    fill(tmp_path, {"p1_a": padded("one"), "p2_a": padded("other"), "p3_a": padded("one")})
    found = fingerprints_of(tmp_path)
    assert found["p1_a"] == found["p3_a"] != found["p2_a"]


@pytest.mark.parametrize(
    "vectors",
    [np.zeros((1, 8)), np.full((1, 8), -1), np.eye(8)[:1], np.zeros((3, 8)), np.tile(np.arange(8), (20, 1))],
    ids=["zeros", "filled", "one-hot", "padding", "blank glass"],
)
def test_blank_slides_and_placeholders_are_not_copies(tmp_path, vectors):
    fill(tmp_path, dict.fromkeys(["p1_a", "p2_a"], vectors.astype(np.float16)))
    assert fingerprints_of(tmp_path) == {"p1_a": [], "p2_a": []}


def test_slide_vectors_that_differ_only_slightly_are_not_copies(tmp_path):
    vector = np.arange(1000, 1008, dtype=np.float16)[None]
    fill(tmp_path, {"p1_a": vector, "p2_a": vector + np.float16(0.5), "p3_a": vector})
    found = fingerprints_of(tmp_path)
    assert found["p1_a"] == found["p3_a"] != found["p2_a"]


def test_a_copy_in_another_precision_is_recognised(lake, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(10, 16))
    vectors[5, 0] = 1 + 2**-11 + 2**-30  # rounds up to float16, but down by way of float32
    for kind in ("float16", "float32", "float64"):
        pq.write_table(pa.table({"embedding": list(vectors.astype(kind))}), tmp_path / f"{kind}.parquet")
    lake.import_features("c", *tmp_path.glob("*.parquet"), extractor="e")
    found = fingerprints_of(lake.uri)
    assert found["float16"] == found["float32"] == found["float64"] != []


def test_a_fingerprint_is_the_same_in_every_release(tmp_path):
    vectors = (np.arange(80).reshape(10, 8) ** 2).astype("<f2")
    fill(tmp_path, {"p1_a": vectors, "p2_a": vectors[:2]})
    contents = {"p1_a": b"10:" + vectors[1:9].tobytes()[1::2], "p2_a": b"2:" + vectors[:2].tobytes()}
    assert fingerprints_of(tmp_path) == {
        slide: [hashlib.sha256(content).hexdigest()[:32]] for slide, content in contents.items()
    }
