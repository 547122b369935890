"""The engine and its GPU arrangements, run on the CPU."""

import itertools
import threading

import numpy as np
import pytest
import timm
import torch

from benchmarks.plain import cosines, plain_vectors
from slidelake.encoders.catalogue import find_encoder
from slidelake.encoders.extractor import Extractor
from slidelake.encoders.fp8 import AfterNorm, PerToken
from slidelake.encoders.inference import feed, runner
from slidelake.encoders.inference.engine import Engine
from slidelake.encoders.inference.fp8_check import check_fp8
from slidelake.encoders.inference.job import Job
from slidelake.encoders.inference.runner import Runner, Tuning
from slidelake.encoders.weights import load_weights
from slidelake.errors import InputError, SlidelakeError
from slidelake.slides.recipe import choose_recipe
from tests.encoders.tiny import tiny_network, tiny_record
from tests.slides.pictures import damage, small_slide, tissue

CPU = torch.device("cpu")
BATCH = torch.from_numpy(tissue(32, 32 * 11).reshape(11, 32, 32, 3)).permute(0, 3, 1, 2)


@pytest.fixture
def make(tmp_path):
    def make(name="tiny", *, recipe=None, precision="default", **settings):
        encoder = find_encoder(tiny_record(tmp_path, name, **settings))
        weights = load_weights(encoder)
        described = {"encoder": encoder, "recipe": choose_recipe(recipe, {}), "precision": precision}
        return Extractor(name=name, weights_digest=weights.digest, dim=weights.dim, **described), weights.arrays

    return make


def engine(*made):
    return Engine([it for it, _ in made], {it.weights_digest: arrays for it, arrays in made}, CPU, threads=2)


def vectors(made, tuning=None):
    return Runner(*made, CPU, tuning).start(BATCH)()


def test_batches_that_span_slides_return_to_their_own_patches(tmp_path, make, monkeypatch):
    monkeypatch.setattr("slidelake.slides.plan._CHUNK_BYTES", 3 * 3 * 256**2)
    networks = {"a": tiny_network(1), "b": tiny_network(2)}
    made = {name: make(name, network=network) for name, network in networks.items()}
    asked = zip([(3, 1), (1, 1), (5, 2), (2, 1), (3, 3)], itertools.cycle(["ab", "a", "ab", "b"]))
    jobs = [
        Job(str(small_slide(tmp_path / f"{seed}.svs", seed=seed, patches=patches)), 0.5, tuple(names))
        for seed, (patches, names) in enumerate(asked)
    ]
    outcomes = list(engine(*made.values()).embed(jobs))
    assert [(it.job, len(it.corners)) for it in outcomes] == list(zip(jobs, [3, 1, 10, 2, 9], strict=True))
    for outcome in outcomes:
        assert tuple(outcome.vectors) == outcome.job.extractors
        for name, ours in outcome.vectors.items():
            plain = plain_vectors(networks[name], made[name][0].encoder, outcome.job.uri, outcome.corners, 256)
            np.testing.assert_allclose(ours, plain, atol=0.02)


def test_the_centre_is_cropped_where_an_encoder_asks(tmp_path, make):
    made, path = make(crop=0.5), str(small_slide(tmp_path / "a.svs"))
    (outcome,) = engine(made).embed([Job(path, 0.5, ("tiny",))])
    plain = plain_vectors(tiny_network(), made[0].encoder, path, outcome.corners + 64, 128)
    assert cosines(outcome.vectors["tiny"], plain).min() > 0.999


def test_stain_normalisation_shares_a_pass_and_changes_only_its_own_vectors(tmp_path, make, monkeypatch):
    opened, open_slide = [], feed.open_slide
    monkeypatch.setattr(feed, "open_slide", lambda path: opened.append(path) or open_slide(path))
    made, path = [make("raw"), make("stained", recipe="stain=macenko")], str(small_slide(tmp_path / "a.svs"))
    both, raw, stained = engine(*made).embed(
        [Job(path, 0.5, it) for it in [("raw", "stained"), ("raw",), ("stained",)]]
    )
    assert len(opened) == 3
    for name, alone in (raw.vectors | stained.vectors).items():
        np.testing.assert_allclose(both.vectors[name], alone, atol=0.005)
    assert np.abs(both.vectors["raw"] - both.vectors["stained"]).max() > 0.1


def test_a_bad_slide_costs_only_itself(tmp_path, make):
    good, damaged = (str(small_slide(tmp_path / f"{name}.svs")) for name in "ab")
    damage(tmp_path / "b.svs", 0)
    jobs = [Job(uri, 0.5, ("tiny",)) for uri in (good, damaged, str(tmp_path / "gone.svs"), good)]
    first, lost, gone, last, borne = engine(make()).embed([*jobs, Job(damaged, 0.5, ("tiny",), max_unreadable=0.2)])
    assert "damaged tiles cost over 5%" in lost.failure
    assert gone.failure
    assert not lost.vectors
    np.testing.assert_allclose(first.vectors["tiny"], last.vectors["tiny"], atol=0.005)
    assert (borne.failure, borne.unreadable) == (None, 1)
    np.testing.assert_allclose(borne.vectors["tiny"], first.vectors["tiny"][1:], atol=0.005)


def test_an_embed_that_is_abandoned_leaves_no_thread(tmp_path, make, monkeypatch):
    monkeypatch.setattr("slidelake.slides.plan._CHUNK_BYTES", 1)
    job, before = Job(str(small_slide(tmp_path / "a.svs", patches=(8, 6))), 0.5, ("tiny",)), set(threading.enumerate())
    chunks = feed.feed([job] * 3, {"tiny": make()[0].recipe}, threads=1, pin=False)
    next(chunks)
    chunks.close()
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_a_processor_that_has_bfloat16_uses_it_for_resnets_alone(make, monkeypatch):
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    network = timm.create_model("test_resnet", num_classes=0)
    resnet = make("resnet", network=network, architecture="test_resnet", options={})
    assert not np.array_equal(vectors(resnet), vectors(resnet, Tuning(torch.float32)))
    assert cosines(vectors(resnet), vectors(resnet, Tuning(torch.float32))).min() > 0.999
    np.testing.assert_array_equal(vectors(make()), vectors(make(), Tuning(torch.float32)))


def test_an_overflow_in_float16_is_told_once_and_every_batch_under_way_is_computed_again(make, caplog):
    network = tiny_network()
    network.patch_embed.proj.weight.data *= 1e5
    made = make(network=network)
    narrow = Runner(*made, CPU, Tuning(torch.float16))
    for finish in [narrow.start(BATCH), narrow.start(BATCH)]:
        np.testing.assert_array_equal(finish(), vectors(made))
    assert np.isfinite(vectors(made)).all()
    assert caplog.text.count("tiny overflows in float16, so it goes on in float32") == 1


def test_vectors_that_float16_cannot_hold_are_never_returned(tmp_path, make):
    network = tiny_network()
    network.norm.weight.data *= 1e6
    (outcome,) = engine(make(network=network)).embed([Job(str(small_slide(tmp_path / "a.svs")), 0.5, ("tiny",))])
    assert "float16 cannot hold" in outcome.failure
    assert not outcome.vectors


@pytest.mark.parametrize("room", [2, 0])
def test_the_batch_is_halved_until_it_fits(make, room):
    def allocate(_, inputs):
        if len(inputs[0]) > room:
            raise torch.OutOfMemoryError

    cramped = Runner(*make(), CPU, Tuning(batch_size=16))
    cramped._network.register_forward_pre_hook(allocate)
    if room:
        np.testing.assert_allclose(cramped.start(BATCH)(), vectors(make()), atol=0.005)
        assert cramped.batch_size == room
    else:
        with pytest.raises(SlidelakeError, match="too little memory"):
            cramped.start(BATCH)


def test_compiled_blocks_see_one_shape(make, monkeypatch):
    shapes, compile = [], torch.compile

    def backend(graph, inputs):
        shapes.extend(tuple(it.shape) for it in inputs if it.dim() == 3)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    np.testing.assert_allclose(vectors(make(), Tuning(compiled=True)), vectors(make()), atol=0.005)
    assert set(shapes) == {(8, 17, 40)}


def test_without_a_compiler_it_still_runs(make, monkeypatch, caplog):
    def backend(*_):
        raise RuntimeError("no C compiler")

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    np.testing.assert_array_equal(vectors(make(), Tuning(compiled=True)), vectors(make()))
    assert caplog.text.count("Running uncompiled") == 1


def test_fp8_products_of_any_width_are_close():
    torch.manual_seed(0)
    linear, inputs = torch.nn.Linear(43, 21).requires_grad_(False), torch.randn(3, 5, 43) * torch.rand(3, 5, 1) * 100
    error = (PerToken(linear)(inputs) - linear(inputs)).norm(dim=-1) / linear(inputs).norm(dim=-1)
    assert 0.005 < error.mean() < 0.05


def test_fp8_after_a_layer_norm_holds_even_a_token_of_one_huge_value():
    torch.manual_seed(0)
    linear, norm, inputs = torch.nn.Linear(43, 21), torch.nn.LayerNorm(43), torch.randn(44, 43)
    norm.weight.data, norm.bias.data = torch.randn(43).exp(), torch.randn(43)
    inputs.diagonal().fill_(1e4)
    with torch.no_grad():
        found, expected = AfterNorm(linear, norm)(norm(inputs)), linear(norm(inputs))
    assert 0.005 < ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.08


def test_an_fp8_vector_does_not_depend_on_the_rest_of_its_batch(make):
    narrow = Runner(*make(precision="fp8"), CPU, Tuning())
    np.testing.assert_allclose(narrow.start(BATCH[:1])()[0], narrow.start(BATCH)()[0], atol=1e-3)


def test_fp8_needs_a_gpu_that_has_it(make):
    with pytest.raises(InputError, match=r"8\.9 or higher"):
        vectors(make(precision="fp8"))


def test_fp8_is_checked_on_the_users_patches(tmp_path, make, monkeypatch):
    monkeypatch.setattr(runner, "supports_fp8", lambda _: True)
    jobs = [Job(str(small_slide(tmp_path / "a.svs")), 0.5, ("tiny",))]
    mean, least = check_fp8(*make(precision="fp8"), jobs, CPU, 1)
    assert 0.995 < least <= mean < 1

    touchy = tiny_network()
    for block in touchy.blocks:
        block.attn.qkv.weight.data *= 300
    with pytest.raises(SlidelakeError, match=r"strays from 16-bit.*Nothing was stored"):
        check_fp8(*make(precision="fp8", network=touchy), jobs, CPU, 1)
