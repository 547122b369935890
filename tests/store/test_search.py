import json

import numpy as np
import pytest
from PIL import Image

import slidelake
from slidelake.data.store import search
from slidelake.errors import InputError
from tests.store.filling import add_labels, enter, fill, vectors_of, write_h5


def clustered(slide):
    centres = vectors_of("centres", 10, 64)
    return centres[np.arange(400) % 10] + vectors_of(slide, 400, 64) * np.float16(0.5)


def exact(slides, target, k):
    scores = {}
    for slide, vectors in slides.items():
        unit = vectors.astype(float) / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
        scores |= {(slide, patch): cosine for patch, cosine in enumerate(unit @ target / np.linalg.norm(target))}
    return dict(sorted(scores.items(), key=lambda item: -item[1])[:k])


def found(hits):
    return {(hit["slide"], hit["patch"]): hit["similarity"] for hit in hits}


@pytest.fixture(scope="module")
def two_cohorts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    slides = {slide: vectors_of(slide, 30) for slide in ["p1_a", "p2_a", "q1_a"]}
    fill(folder / "lake", {slide: slides[slide] for slide in ["p1_a", "p2_a"]}, gathered=True)
    fill(folder / "lake", {"q1_a": slides["q1_a"]}, cohort="d")
    lake = slidelake.open(folder / "lake")
    add_labels(lake, folder, "patient,age\np1,50\np2,60\n")
    return lake, slides, slides["p2_a"][3].astype(float)


def test_python_sql_and_the_command_line_find_the_exact_neighbours(two_cohorts, cli):
    lake, slides, target = two_cohorts
    expected = dict(list(exact(slides, target, 8).items())[1:])
    printed = cli("--lake", lake.uri, "similar", "c", "p2_a", 3, "--extractor", "e", "-k", 7, "--format", "json").out
    for hits in (
        lake.similar("c", "p2_a", 3, extractor="e", k=7).to_pylist(),
        lake.sql("FROM nearest('e', 'c', $slide, 3, k := 7)", slide="p2_a").to_arrow_table().to_pylist(),
        json.loads(printed),
    ):
        assert list(found(hits)) == list(expected)
        assert found(hits) == pytest.approx(expected, abs=1e-3)


def test_filters_apply_before_the_search_and_hits_join(two_cohorts):
    lake, slides, target = two_cohorts
    hits = lake.similar("c", "p2_a", 3, extractor="e", k=5, among="cohort = 'd'").to_pylist()
    assert list(found(hits)) == list(exact({"q1_a": slides["q1_a"]}, target, 5))
    assert not lake.similar("c", "p2_a", 3, extractor="e", among="false").num_rows
    joined = lake.sql(
        "SELECT age, count(*) FROM nearest('e', 'c', 'p2_a', 3, among := $among) JOIN labels USING (cohort, patient) "
        "GROUP BY age",
        among="patient IN (SELECT patient FROM labels WHERE age < 55)",
    )
    assert joined.fetchall() == [(50, 20)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["similar", "c", "p1_a", 30, "--extractor", "e"], "has no patch 30"),
        (["similar", "c", "p1_a", 0, "--extractor", "e", "-k", 0], "1 to 10,000"),
        (["similar", "c", "p1_a", 0, "--extractor", "e", "--among", "slide::INT > 0"], "Could not convert"),
        (["sql", "FROM nearest('x', 'c', 'p1_a', 0)"], "no extractor 'x'"),
    ],
)
def test_wrong_searches_are_explained(two_cohorts, cli, arguments, cause):
    status, _, messages = cli("--lake", two_cohorts[0].uri, *arguments)
    assert status == 2
    assert cause in messages
    assert ".py" not in messages


def test_the_index_keeps_up_with_new_stale_and_removed_slides(lake, monkeypatch):
    monkeypatch.setattr(search, "_FEWEST_INDEXED", 1000)
    slides = {f"p{number}_a": clustered(f"p{number}") for number in range(12)}
    store = fill(lake.uri, slides)
    table = store.vectors(store.extractor("e"))

    def assert_finds_neighbours():
        expected = set(exact(slides, slides["p0_a"][0].astype(float), 21)) - {("p0_a", 0)}
        hits = found(lake.similar("c", "p0_a", 0, extractor="e").to_pylist())
        assert len(hits.keys() & expected) >= 19
        assert {slide for slide, _ in hits} <= slides.keys()
        return hits

    lake.compact(index=True)
    assert table.create().has_index
    assert_finds_neighbours()
    slides["twin_a"] = slides["p0_a"][:1] * np.float16(2)
    fill(lake.uri, {"twin_a": slides["twin_a"]})
    enter(store, ["p1_a"], revision=1)
    lake.remove("c", patients=["p2"])
    del slides["p1_a"], slides["p2_a"]
    assert ("twin_a", 0) in assert_finds_neighbours()
    assert search.lacks_rows(table)
    lake.compact(now=True)
    assert not search.lacks_rows(table)
    assert ("twin_a", 0) in assert_finds_neighbours()


def test_zero_and_huge_vectors(lake):
    fill(lake.uri, {"p1_a": np.array([[0, 0], [6e4, 6e4], [6e4, 0], [1e-4, 1e-4]], np.float16)})
    hits = found(lake.similar("c", "p1_a", 1, extractor="e").to_pylist())
    assert hits == pytest.approx({("p1_a", 3): 1, ("p1_a", 2): 0.5**0.5}, abs=1e-3)
    with pytest.raises(InputError, match="all zeros"):
        lake.similar("c", "p1_a", 0, extractor="e")


def test_the_contact_sheet_shows_the_pixels_of_each_hit(lake, cli, tmp_path):
    colours = [(200, 40, 40), (40, 200, 40), (40, 40, 200)]
    Image.fromarray(np.uint8([colours]).repeat(256, 0).repeat(256, 1)).save(tmp_path / "s.png")
    lake.add_slides("c", tmp_path / "s.png", mpp=0.5)
    arrays = {"features": np.float32([[1, 0], [0, 1], [1, 0.1]]), "coords": [[0, 0], [256, 0], [512, 0]]}
    lake.import_features(
        "c", write_h5(tmp_path / "s.h5", {"coords": {"patch_size_level0": 256}}, **arrays), extractor="e"
    )
    assert cli("similar", "c", "s", 0, "--extractor", "e", "--sheet", "hits.png").status == 0
    with Image.open(tmp_path / "hits.png") as sheet:
        row = [tuple(pixel) for pixel in np.asarray(sheet.convert("RGB"))[80].tolist()]
    assert row.index(colours[2]) < row.index(colours[1])
