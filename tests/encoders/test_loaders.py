"""Each encoder, shrunk, against a reference that is built as its authors build it and saved as they publish it."""

import re
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from timm.layers import SwiGLUPacked
from torch import nn
from torch.nn import functional as F

from slidelake._util.onednn import use_onednn
from slidelake.encoders.catalogue import ENCODERS
from slidelake.encoders.networks import build_network, empty_network
from slidelake.encoders.shortcuts import take_shortcuts
from slidelake.encoders.weights import load_weights

SMALL_VIT = {"depth": 2, "embed_dim": 48, "num_heads": 2}
SMALL_SWIN = {"embed_dim": 24, "depths": (2, 1, 1, 1), "num_heads": (1, 2, 4, 8)}
LS = {"img_size": 224, "init_values": 1e-5}
SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
DYNAMIC = {"dynamic_img_size": True}
TIMM_VITS = {
    "uni": ("vit_large_patch16_224", LS | DYNAMIC),
    "uni2": (
        "vit_giant_patch14_224",
        LS | SWIGLU | DYNAMIC | {"mlp_ratio": 5.33334, "reg_tokens": 8, "no_embed_class": True},
    ),
    "virchow": ("vit_huge_patch14_224", LS | SWIGLU | {"mlp_ratio": 5.3375, "global_pool": ""}),
    "virchow2": ("vit_huge_patch14_224", LS | SWIGLU | {"mlp_ratio": 5.3375, "reg_tokens": 4, "global_pool": ""}),
    "gpfm": ("vit_large_patch14_dinov2", LS),
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", LS | {"global_pool": "token"}),
    "h-optimus-1": ("vit_giant_patch14_reg4_dinov2", LS | {"global_pool": "token"}),
    "h0-mini": ("vit_base_patch14_reg4_dinov2", LS | SWIGLU | {"mlp_ratio": 5.33334}),
    "prov-gigapath": ("vit_giant_patch14_dinov2", LS | {"patch_size": 16, "mlp_ratio": 5.33334}),
    "lunit": ("vit_small_patch8_224", {}),
    "kaiko-s8": ("vit_small_patch8_224", {}),
    "kaiko-s16": ("vit_small_patch16_224", {}),
    "kaiko-b8": ("vit_base_patch8_224", {}),
    "kaiko-b16": ("vit_base_patch16_224", {}),
    "kaiko-l14": ("vit_large_patch14_reg4_dinov2", DYNAMIC | {"img_size": 518}),
}
TRANSFORMERS = {
    "dinov2-small": ("Dinov2", {"patch_size": 14, "image_size": 518}),
    "phikon": ("ViT", {"patch_size": 16, "intermediate_size": 192}),
    "phikon-v2": ("Dinov2", {"patch_size": 16}),
    "midnight": ("Dinov2", {"patch_size": 14, "image_size": 518, "use_swiglu_ffn": True}),
}


def stirred(network):
    """Fresh networks have zero biases, unit norms and idle blocks, which would hide a misplaced tensor."""
    torch.manual_seed(0)
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "running_var" in name else tensor.add_(0.1 * torch.randn_like(tensor))
    return network.eval()


def saved(content, folder, name):
    path = folder / ENCODERS[name].file if ENCODERS[name].hub else folder / "checkpoint.pth"
    (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return path


@torch.inference_mode()
@mock.patch("slidelake._util.onednn._FEWEST_PRODUCTS", 0)  # or these shrunken layers would not reach oneDNN
def our_vectors(name, checkpoint, shrink, images):
    encoder = ENCODERS[name]
    encoder = encoder.model_copy(update={"options": encoder.options | shrink, "weights": checkpoint})
    weights = load_weights(encoder)
    network = build_network(encoder, {key: torch.from_numpy(array) for key, array in weights.arrays.items()})
    take_shortcuts(network)
    use_onednn(network)
    vectors = network(images)
    assert vectors.shape == (len(images), weights.dim)
    return vectors


@torch.inference_mode()
def assert_same_vectors(name, checkpoint, shrink, reference):
    images = torch.randn(2, 3, ENCODERS[name].input_px, ENCODERS[name].input_px)
    expected = reference(images)
    found = our_vectors(name, checkpoint, shrink, images)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())


def assert_same_readouts(name, checkpoint, tokens_of, first_patch):
    """The class token with the mean of the patches' tokens, and as `NAME-cls` without it."""

    def joined(images):
        tokens = tokens_of(images)
        return torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], dim=1)

    assert_same_vectors(name, checkpoint, SMALL_VIT, joined)
    assert_same_vectors(f"{name}-cls", checkpoint, SMALL_VIT, lambda images: tokens_of(images)[:, 0])


def test_every_encoder_is_covered_here():
    variants = {"virchow-cls", "virchow2-cls", "midnight-cls"}
    others = {"conch", "conch-v1.5", "ctranspath", "retccl", "resnet18", "resnet50"}
    assert {*TIMM_VITS, *TRANSFORMERS, *variants, *others} == set(ENCODERS)


@pytest.mark.parametrize("name", ENCODERS)
def test_the_full_network_has_the_published_size(name):
    network = empty_network(ENCODERS[name])
    assert network.dim == ENCODERS[name].dim
    millions = sum(parameter.numel() for parameter in network.parameters()) / 1e6
    assert millions == pytest.approx(ENCODERS[name].million_parameters, rel=0.004)


@pytest.mark.parametrize("name", TIMM_VITS)
def test_timm_transformers(tmp_path, name):
    architecture, options = TIMM_VITS[name]
    model = stirred(timm.create_model(architecture, num_classes=0, **options | SMALL_VIT))
    checkpoint = saved(model.state_dict(), tmp_path, name)
    if first_patch := {"virchow": 1, "virchow2": 5}.get(name):
        assert_same_readouts(name, checkpoint, model, first_patch)
    else:
        assert_same_vectors(name, checkpoint, SMALL_VIT, model)


def test_gpfms_training_checkpoint(tmp_path):
    model = stirred(timm.create_model("vit_large_patch14_dinov2", num_classes=0, **LS | SMALL_VIT))
    chunked = {re.sub(r"blocks\.(\d)", r"blocks.\1.\1", key): value for key, value in model.state_dict().items()}
    teacher = {f"backbone.{key}": value for key, value in (chunked | {"mask_token": torch.ones(1, 48)}).items()}
    checkpoint = saved({"teacher": teacher | {"dino_head.mlp.0.weight": torch.ones(2, 48)}}, tmp_path, "gpfm")
    assert_same_vectors("gpfm", checkpoint, SMALL_VIT, model)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_checkpoints_of_the_transformers_library(tmp_path, name):
    import transformers

    family, options = TRANSFORMERS[name]
    config = getattr(transformers, f"{family}Config")(
        hidden_size=48, num_hidden_layers=2, num_attention_heads=2, **options
    )
    model = stirred(getattr(transformers, f"{family}Model")(config))
    model.save_pretrained(tmp_path)
    checkpoint = tmp_path / "model.safetensors"
    if name == "midnight":
        assert_same_readouts(name, checkpoint, lambda images: model(images).last_hidden_state, first_patch=1)
    else:
        assert_same_vectors(name, checkpoint, SMALL_VIT, lambda images: model(images).last_hidden_state[:, 0])


@pytest.mark.parametrize("name", ["retccl", "resnet18", "resnet50"])
def test_resnets_against_torchvision(tmp_path, name):
    resnet = torchvision.models.resnet
    model = stirred(resnet.ResNet(resnet.BasicBlock if name == "resnet18" else resnet.Bottleneck, [1, 1, 1, 1]))
    state = {key: value for key, value in model.state_dict().items() if name != "retccl" or not key.startswith("fc.")}
    model.fc = nn.Identity()
    assert_same_vectors(name, saved(state, tmp_path, name), {"layers": (1, 1, 1, 1)}, model)


def test_conch(tmp_path):
    visual, pool = nn.Module(), nn.Module()
    visual.trunk = timm.create_model("vit_base_patch16_224", num_classes=0, img_size=448, **SMALL_VIT)
    visual.attn_pool_contrast, visual.ln_contrast = pool, nn.LayerNorm(512)
    visual.proj_contrast, visual.ln_caption = nn.Parameter(torch.ones(512, 512)), nn.LayerNorm(48)
    pool.query, pool.ln_q, pool.ln_k = nn.Parameter(torch.zeros(1, 512)), nn.LayerNorm(512), nn.LayerNorm(48)
    pool.attn = nn.MultiheadAttention(512, 8, kdim=48, vdim=48)
    state = {f"module.visual.{key}": value for key, value in stirred(visual).state_dict().items()}

    def reference(images):
        tokens = pool.ln_k(visual.trunk.forward_features(images)).transpose(0, 1)
        query = pool.ln_q(pool.query)[:, None].repeat(1, len(images), 1)
        return visual.ln_contrast(pool.attn(query, tokens, tokens)[0][0])

    checkpoint = saved({"state_dict": state | {"module.text.cls_emb": torch.ones(3)}}, tmp_path, "conch")
    assert_same_vectors("conch", checkpoint, SMALL_VIT, reference)


def conch_v15_case(positions):
    """A checkpoint with the published names, and an image. NumPy's legacy generator never changes its numbers."""
    trunk = timm.create_model("vit_large_patch16_224", num_classes=0, init_values=1.0, **SMALL_VIT)
    pool = {"query": (1, 768), "to_q.weight": (768, 768), "to_kv.weight": (1536, 48), "to_out.weight": (768, 768)}
    shapes = {f"trunk.{key}": value.shape for key, value in trunk.state_dict().items()}
    shapes |= {f"attn_pool_contrast.{key}": shape for key, shape in pool.items()}
    for norm, width in [("attn_pool_contrast.ln_q", 768), ("attn_pool_contrast.ln_k", 48), ("ln_contrast", 768)]:
        shapes |= {f"{norm}.weight": (width,), f"{norm}.bias": (width,)}
    random = np.random.RandomState(0)
    state = {key: random.uniform(-0.2, 0.2, shape) + (len(shape) == 1) for key, shape in sorted(shapes.items())}
    state["trunk.pos_embed"] = random.uniform(-9, 9, (1, positions, 48))
    image = torch.tensor(random.uniform(-1, 1, (1, 3, 448, 448))).float()
    return {key: torch.tensor(values).float() for key, values in state.items()}, image


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        (197, [1.73759, -0.41408, 0.54897, 1.7226, 0.68227, 0.90474]),
        (785, [1.95211, -0.81233, 0.52979, 1.58972, 0.22639, 1.38745]),
    ],
)
def test_conch_v15_gives_what_trident_gave_for_the_same_checkpoint(tmp_path, positions, expected):
    """Every 128th value from TRIDENT's own tower (commit a91fa84), shrunk alike. It stretches positions unlike timm."""
    state, image = conch_v15_case(positions)
    found = our_vectors("conch-v1.5", saved(state, tmp_path, "conch-v1.5"), SMALL_VIT, image)
    assert found[0, ::128].tolist() == pytest.approx(expected, abs=1e-4)


def test_ctranspath(tmp_path):
    swin = timm.create_model("swin_tiny_patch4_window7_224", num_classes=0, **SMALL_SWIN)
    stem = swin.patch_embed.proj = nn.Sequential(
        *(nn.Conv2d(3, 3, 3, 2, 1, bias=False), nn.BatchNorm2d(3), nn.ReLU()),
        *(nn.Conv2d(3, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6), nn.ReLU()),
        nn.Conv2d(6, 24, 1),
    )
    state = {
        re.sub(r"(\d)\.downsample", lambda at: f"{int(at[1]) - 1}.downsample", key): value
        for key, value in stirred(swin).state_dict().items()
    }
    state["layers.0.blocks.1.attn_mask"] = torch.zeros(64, 49, 49)
    state["layers.0.blocks.0.attn.relative_position_index"] = torch.zeros(49, 49, dtype=torch.long)

    def reference(images):
        tokens = swin.norm(swin.layers(swin.patch_embed.norm(stem(images).permute(0, 2, 3, 1))))
        return F.adaptive_avg_pool2d(tokens.permute(0, 3, 1, 2), 1).flatten(1)

    assert_same_vectors("ctranspath", saved({"model": state}, tmp_path, "ctranspath"), SMALL_SWIN, reference)
