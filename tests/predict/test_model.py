import json
import shutil

import pytest

from slidelake.errors import InputError
from slidelake.workflows.predict.saved_model import Model
from tests.predict.cohort import study, train


def edit_card(folder, **changes):
    (folder / "model.json").write_text(json.dumps(json.loads((folder / "model.json").read_text()) | changes))


def flip_last_byte(folder):
    content = (folder / "weights.safetensors").read_bytes()
    (folder / "weights.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (flip_last_byte, "weights.safetensors is damaged"),
        (lambda folder: (folder / "weights.safetensors").unlink(), "not a whole slidelake model"),
        (lambda folder: (folder / "model.json").write_text('{"format'), "not a whole slidelake model"),
        (lambda folder: (folder / "model.json").write_text("[]"), "not a whole slidelake model"),
        (lambda folder: edit_card(folder, format_version=3, novel=1), "too new. Upgrade"),
        (lambda folder: edit_card(folder, calibrations=[]), "another number of fits"),
        (lambda folder: edit_card(folder, settings={"extractor": "tiny", "model": "tangle"}), "not a whole"),
    ],
)
def test_a_spoiled_model_is_refused(model, tmp_path, spoil, message):
    spoil(copy := shutil.copytree(model, tmp_path / "copy"))
    with pytest.raises(InputError, match=message):
        Model.load(copy)


def test_the_default_is_the_configuration_that_did_best_on_validation(world, cli, tmp_path):
    query = "SELECT configuration, value FROM metrics WHERE study = 'share' AND split = 'validation'"
    scores = dict(world.lake.sql(query).fetchall())
    assert cli("--lake", world.lake.uri, "export-model", "share", "model").status == 0
    card = Model.load(tmp_path / "model").card
    assert scores[card.configuration] == max(scores["tiny attmil"], scores["tiny linear"])
    assert (len(card.calibrations), card.extractor.record["extractor"]["recipe"]["tissue"]) == (2, "none")


def test_export_replaces_a_model_but_nobody_s_other_files(world, model, tmp_path):
    world.lake.export_model("share", copy := shutil.copytree(model, tmp_path / "copy"), configuration="tiny linear")
    assert Model.load(copy).card.configuration == "tiny linear"
    (tmp_path / "requirements.txt").write_text("mine")
    with pytest.raises(InputError, match="folder of its own"):
        world.lake.export_model("share", tmp_path)
    assert (tmp_path / "requirements.txt").read_text() == "mine"


def test_a_refit_model_is_one_fit_a_seed_and_gives_the_external_rows(world):
    train(world.lake, study("refit", final="refit"))
    query = "FROM predictions WHERE study = 'refit' AND split = 'outside' AND model = 'linear' ORDER BY patient"
    stored = world.lake.sql(query).to_arrow_table()["prediction"].to_pylist()
    assert world.lake.predict("refit", cohort="outside")["prediction"].to_pylist() == pytest.approx(stored, abs=1e-3)


def test_patients_held_out_by_a_fixed_split_are_not_marked(world):
    described = study("held", split=[2, 1, 1])
    del described["folds"]
    train(world.lake, described)
    tested = world.lake.sql("SELECT patient FROM predictions WHERE study = 'held' AND split = 'test'").fetchall()
    scores = world.lake.predict("held", cohort="own").to_pylist()
    assert {(row["patient"],) for row in scores if not row["trained_on"]} == set(tested) != set()
