import csv
import shutil

import numpy as np
import pytest

import slidelake
from slidelake.errors import InputError
from slidelake.slides.synthetic import write_slide
from tests.predict.cohort import RECIPE, dark_patches, new_slide, paint, study, train, write_encoder, write_features

PATIENT = r"[a-z]+\d+"


def read_scores(out):
    with (out / "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("configuration", ["tiny attmil", "tiny linear"])
def test_files_and_the_store_give_the_study_s_own_predictions(world, configuration):
    query = "FROM predictions WHERE study = 'share' AND split = 'outside' AND configuration = $name ORDER BY patient"
    stored = world.lake.sql(query, name=configuration).to_arrow_table().to_pydict()
    assert np.ptp(stored["prediction"]) > 30
    for source in ([world.folder / "outside"], []):
        how = {"patient_regex": PATIENT} if source else {"cohort": "outside"}
        scores = world.lake.predict("share", *source, configuration=configuration, **how).to_pydict()
        assert scores["patient"] == stored["patient"]
        assert scores["prediction"] == pytest.approx(stored["prediction"], abs=1e-3)
        assert scores["class_gt50"] == stored["predicted_class"]
        assert scores["probability_gt50"] == pytest.approx([own[0] for own in stored["probabilities"]], abs=1e-3)
        assert scores["low"] + scores["high"] == pytest.approx(stored["low"] + stored["high"], abs=1e-3)
        assert (scores["slides"], scores["patches"], scores["trained_on"]) == ([2] * 4, [48] * 4, [False] * 4)


def test_a_training_slide_scores_as_in_the_store_and_is_marked_under_any_name(world, model, tmp_path, caplog):
    stored = world.lake.predict(model, cohort="own").to_pylist()
    assert all(row["trained_on"] for row in stored)
    shutil.copy(world.folder / "own" / "own07-a.svs", tmp_path / "renamed.svs")
    files = [tmp_path / "renamed.svs", new_slide(tmp_path / "OWN03.svs"), new_slide(tmp_path / "stranger.svs", 1001)]
    scores = {row["patient"]: row for row in world.lake.predict(model, *files).to_pylist()}
    assert {name: row["trained_on"] for name, row in scores.items()} == {"renamed": 1, "OWN03": 0, "stranger": 0}
    assert scores["renamed"]["prediction"] == pytest.approx(stored[7]["prediction"], abs=1e-3)
    world.lake.predict("share", *files)  # only the lake knows names
    assert "trained on OWN03, renamed," in caplog.text


def test_the_command_needs_no_lake_and_no_ray(model, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started for one slide"))
    ended = cli("predict", model, new_slide(tmp_path / "new.svs", share=0.75), "--out", "out")
    assert ended.status == 0
    (row,) = read_scores(tmp_path / "out")
    assert float(row["low"]) < 75 < float(row["high"])
    assert (row["class_gt50"], row["class_median"], row["unfamiliar"]) == ("positive", "positive", "False")
    assert "Scored 1 patient from 1 slide" in ended.err
    assert "split" not in ended.err
    assert sorted(str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*") if file.is_file()) == [
        "new.svs",
        *(f"out/new/{name}" for name in ("index.html", "new.geojson", "new.heatmap.png", "new.top.png")),
        "out/predictions.csv",
    ]


def test_another_stain_is_flagged(model, lake, tmp_path):
    write_slide(tmp_path / "green.svs", paint(dark_patches(7))[..., [1, 0, 2]].copy(), 1.0)
    scores = lake.predict(model, new_slide(tmp_path / "alike.svs"), tmp_path / "green.svs", out=tmp_path / "out")
    assert scores["unfamiliar"].to_pylist() == [False, True]
    warned = ["is unlike" in (tmp_path / "out" / name / "index.html").read_text() for name in ("alike", "green")]
    assert warned == [False, True]


def test_a_bad_slide_is_named_and_counted_and_the_others_are_scored(model, cli, tmp_path):
    new_slide(tmp_path / "in" / "p1-a.svs")
    new_slide(tmp_path / "in" / "p2-a.svs", 1001)
    (tmp_path / "in" / "p1-broken.svs").write_bytes(b"not a slide")
    write_slide(tmp_path / "in" / "p2-coarse.svs", paint(dark_patches(3)), 4.0)
    ended = cli("predict", model, "in", "--out", "out", "--patient-regex", PATIENT, "--no-heatmaps")
    assert ended.status == 1
    assert "p1-broken.svs" in ended.err
    assert "  p2-coarse: " in ended.err
    counts = [(row["patient"], row["slides"], row["slides_left_out"]) for row in read_scores(tmp_path / "out")]
    assert counts == [("p1", "1", "1"), ("p2", "1", "1")]
    assert cli("predict", model, "in/p2-coarse.svs", "--out", "none").status == 2
    assert not list((tmp_path / "none").iterdir())


def test_other_weights_are_refused_and_moved_ones_are_taken(world, model, lake, tmp_path):
    slide, other = new_slide(tmp_path / "new.svs"), write_encoder(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="other weights than the model was trained on"):
        lake.predict(model, slide, weights=other.with_suffix(".safetensors"))
    moved = shutil.copy(world.folder / "encoder" / "tiny.safetensors", tmp_path / "moved.safetensors")
    assert lake.predict(model, slide, weights=moved) == lake.predict(model, slide)


@pytest.mark.parametrize(("seed", "recipe", "cause"), [(1, RECIPE, "weights"), (0, f"{RECIPE},overlap=0.5", "overlap")])
def test_a_lake_s_namesake_extractor_is_refused(model, lake, tmp_path, seed, recipe, cause):
    lake.add_slides("new", slide := new_slide(tmp_path / "new.svs"))
    lake.embed("new", str(write_encoder(tmp_path / "encoder", seed)), recipe=recipe)
    with pytest.raises(InputError, match=rf"not the vectors that the model was trained on \(.*{cause}.*--extractor"):
        lake.predict(model, cohort="new")
    assert lake.predict(model, cohort="new", extractor="as-trained") == lake.predict(model, slide)


def test_a_model_of_slides_refuses_feature_files(model, lake, tmp_path):
    features = write_features(tmp_path / "features" / "new.h5", np.ones((5, 24)))
    with pytest.raises(InputError, match="another tool's vectors"):
        lake.predict(model, features)
    lake.import_features("new", features, extractor="tiny")
    with pytest.raises(InputError, match="not the vectors that the model was trained on"):
        lake.predict(model, cohort="new")


def test_a_model_of_imported_vectors_takes_only_those(tmp_path):
    lake, random = slidelake.open(tmp_path / "lake", ray=False), np.random.default_rng(0)
    for number in range(16):
        write_features(tmp_path / "own" / f"p{number}.h5", random.normal(number / 4, 1, (8, 6)))
    (tmp_path / "labels.csv").write_text(
        "patient,share\n" + "".join(f"p{number},{6 * number}\n" for number in range(16))
    )
    lake.import_features("own", tmp_path / "own", extractor="theirs")
    lake.add_labels("own", tmp_path / "labels.csv")
    train(lake, study("theirs", external={}, grid={"extractor": "theirs", "model": "linear"}))

    vectors = random.normal(3, 1, (8, 6))
    write_features(tmp_path / "new" / "placed.h5", vectors)
    write_features(tmp_path / "new" / "unplaced.h5", vectors, coordinates=False)
    scores = lake.predict("theirs", tmp_path / "new", out=(out := tmp_path / "out"))
    assert scores["prediction"].to_pylist() == pytest.approx([72, 72], abs=15)
    assert sorted(file.name for file in (out / "placed").iterdir()) == ["index.html", "placed.heatmap.png"]
    assert "without coordinates" in (out / "unplaced" / "index.html").read_text()

    with pytest.raises(InputError, match="trained on imported vectors"):
        lake.predict("theirs", new_slide(tmp_path / "new.svs"))
    with pytest.raises(InputError, match=r"not the vectors .*encoder is third"):
        lake.predict("theirs", write_features(tmp_path / "third.h5", vectors, encoder="third"))
    with pytest.raises(InputError, match=r"not the vectors .*dim is 7"):
        lake.predict("theirs", write_features(tmp_path / "wider.h5", np.ones((8, 7))))


def test_patches_scores_are_kept_for_sql_and_replaced_by_the_next(model, lake, tmp_path):
    lake.add_slides("new", new_slide(tmp_path / "new.svs"))
    for _ in range(2):
        lake.predict(model, cohort="new", keep_scores=True)
    rows = lake.sql("""SELECT score, attention FROM patch_scores JOIN patches USING (cohort, slide, extractor, patch)
        WHERE study = 'share' ORDER BY y, x""").fetchall()
    (scores, attention), dark = np.transpose(rows), dark_patches(1000).ravel()
    assert scores[dark].min() > scores[~dark].max()
    assert attention.mean() == pytest.approx(1)


def test_hostile_names_stay_text(model, lake, tmp_path):
    names = ["../../escaped", "<script>alert(1)</script>", "=cmd|'/c calc'!A1", "x'; DROP TABLE slides", "語" * 150]
    names += ["predictions.csv", ".."]
    with (tmp_path / "manifest.csv").open("w", newline="", encoding="utf-8") as file:
        slides = [new_slide(tmp_path / "in" / f"<b>$^{at}^$.svs", 1000 + at) for at in range(len(names))]
        csv.writer(file).writerows([("path", "patient"), *zip(slides, names, strict=True)])
    out = tmp_path / "deep" / "er" / "out"
    assert sorted(lake.predict(model, tmp_path / "manifest.csv", out=out)["patient"].to_pylist()) == sorted(names)
    pages = list(tmp_path.rglob("index.html"))
    assert [page.parent.parent for page in pages] == [out] * len(names)
    text = "".join(page.read_text() for page in pages)
    assert "&lt;script&gt;" in text
    assert "<script" not in text
    assert "<b>" not in text
    assert {row["patient"] for row in read_scores(out)} == {f"'{name}" if name[0] == "=" else name for name in names}


def test_wrong_use_ends_with_status_2(world, model, cli, tmp_path):
    slide = new_slide(tmp_path / "new.svs")
    for arguments, message in [
        ([model, slide, "--out", slide], "is a file"),
        ([model, "absent.svs", "--out", "out"], "not there"),
        ([model, "--out", "out"], "either slides"),
        (["shore", slide, "--out", "out"], "Did you mean 'share'"),
        (["share", slide, "--out", "out", "--configuration", "tiny attml"], "Did you mean 'tiny attmil'"),
    ]:
        ended = cli("--lake", world.lake.uri, "predict", *arguments)
        assert (ended.status, message in ended.err) == (2, True), ended.err
