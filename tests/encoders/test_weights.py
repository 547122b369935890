import pathlib
from unittest import mock

import huggingface_hub
import pytest
import torch

from slidelake.encoders.catalogue import ENCODERS, find_encoder
from slidelake.encoders.weights import load_weights
from slidelake.errors import InputError, SlidelakeError
from tests.encoders.tiny import tiny_network, tiny_record


@pytest.fixture
def load(tmp_path):
    """Loads whatever is given as the tiny encoder's checkpoint."""

    def load(content):
        path = tmp_path / "weights.pt"
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        return load_weights(find_encoder(tiny_record(tmp_path, weights="weights.pt")))

    return load


@pytest.fixture
def download(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock())
    return huggingface_hub.hf_hub_download


def test_the_digest_follows_the_values_and_not_the_file(tmp_path, load):
    digest = load_weights(find_encoder(tiny_record(tmp_path))).digest
    assert load({"state_dict": tiny_network().state_dict(), "epoch": 3}).digest == digest
    assert load(tiny_network(seed=1).state_dict()).digest != digest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("norm.bias"), "lacks trunk.norm.bias"),
        (lambda state: state.update(extra=torch.ones(1)), "adds trunk.extra"),
        (lambda state: state.update({"norm.bias": torch.ones(7)}), "size mismatch"),
        (lambda state: state.update(pos_embed=torch.ones(3)), "does not hold weights"),
        (lambda state: state.update({"norm.bias": torch.full((40,), torch.nan)}), "not finite"),
    ],
)
def test_weights_load_strictly(load, change, message):
    state = tiny_network().state_dict()
    change(state)
    with pytest.raises(InputError, match=message):
        load(state)


@pytest.mark.parametrize("content", [b"", b"<html>Sign in</html>", b"version https://git-lfs", b"PK\x03\x04\x00"])
def test_a_failed_download_is_not_a_checkpoint(load, content):
    with pytest.raises(InputError, match=r"weights\.pt is damaged"):
        load(content)


def test_a_checkpoint_runs_no_code(tmp_path, load):
    class Marker:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    with pytest.raises(InputError, match="never loaded"):
        load(tiny_network().state_dict() | {"args": Marker()})
    assert not (tmp_path / "ran").exists()


def test_a_gated_model_says_where_to_ask_and_how_to_log_in(cli, download):
    download.side_effect = huggingface_hub.errors.GatedRepoError("401", response=mock.MagicMock())
    status, _, messages = cli("fetch", "uni2")
    assert status == 2
    assert "https://huggingface.co/MahmoodLab/UNI2-h" in messages
    assert "hf auth login" in messages


def test_offline_says_how_to_fetch_ahead(download):
    download.side_effect = huggingface_hub.errors.LocalEntryNotFoundError("offline")
    with pytest.raises(SlidelakeError, match=r"slidelake fetch.*--weights"):
        load_weights(ENCODERS["lunit"])


def test_cached_weights_are_not_asked_for_again(tmp_path, monkeypatch, download):
    encoder = find_encoder(tiny_record(tmp_path, weights=None, hub="lab/tiny"))
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: str(tmp_path / "tiny.safetensors"))
    assert load_weights(encoder).dim == 40
    download.assert_not_called()


def test_weights_that_are_not_on_the_hub_are_asked_for():
    with pytest.raises(InputError, match=r"best_ckpt\.pth.*--weights"):
        load_weights(ENCODERS["retccl"])


@pytest.mark.parametrize(
    ("name", "message"),
    [("virchov2", "Did you mean 'virchow2'"), ("timm:nothing", "timm has no"), ("timm:resnet18.x", "timm has no")],
)
def test_unknown_encoders(name, message):
    with pytest.raises(InputError, match=message):
        find_encoder(name)


@pytest.mark.parametrize(
    "settings",
    [{"architecture": "nothing"}, {"options": {"deepth": 2}}, {"input_px": 64}, {"options": {"num_heads": 7}}],
)
def test_a_wrong_record_is_refused_before_any_slide_is_read(tmp_path, settings):
    with pytest.raises(InputError, match="tiny"):
        load_weights(find_encoder(tiny_record(tmp_path, **settings)))


def test_any_timm_model_has_its_own_statistics_and_weights():
    assert find_encoder("timm:vit_base_patch16_384.augreg_in21k_ft_in1k").mean == (0.5, 0.5, 0.5)
    ours, timms = (load_weights(find_encoder(name)) for name in ("resnet18", "timm:resnet18.a1_in1k"))
    assert ours.arrays.keys() == timms.arrays.keys()
    assert all((array == timms.arrays[name]).all() for name, array in ours.arrays.items())


def test_the_listing_shows_size_dimension_and_licence(cli):
    listing = cli("encoders").out
    (row,) = [line for line in listing.splitlines() if line.strip(" │").startswith("virchow2 ")]
    assert all(fact in row for fact in ("631", "560", "CC-BY-NC-ND"))
