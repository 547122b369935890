"""The encoders that slidelake knows by name. Adding one is adding a record."""

from pathlib import Path
from typing import Any

from slidelake._util.settings import read_yaml
from slidelake.encoders.record import Encoder
from slidelake.errors import InputError, unknown

TIMM_PREFIX = "timm:"

_BIN = "pytorch_model.bin"
_NC_ND = "CC-BY-NC-ND-4.0"
_NON_COMMERCIAL = "non-commercial"
_APACHE = "Apache-2.0"
_AT_224 = {"img_size": 224}
_LAYER_SCALE = {"img_size": 224, "init_values": 1e-5}
_TCGA = ("TCGA",)
_HALVES: dict[str, Any] = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_BIOPTIMUS: dict[str, Any] = {
    "mean": (0.707223, 0.578729, 0.703617),
    "std": (0.211883, 0.230117, 0.177517),
    "file": _BIN,
    "gated": True,
    "patch_px": 224,
}

# fmt: off
_RECORDS = [
    Encoder(
        name="resnet18", architecture="resnet18", hub="timm/resnet18.a1_in1k",
        licence=_APACHE, million_parameters=11.2, dim=512,
    ),
    Encoder(
        name="resnet50", architecture="resnet50", hub="timm/resnet50.a1_in1k",
        licence=_APACHE, million_parameters=23.5, dim=2048,
    ),
    Encoder(
        name="dinov2-small", architecture="vit_small_patch14_dinov2", options=_AT_224,
        layout="transformers", hub="facebook/dinov2-small", interpolation="bicubic",
        licence=_APACHE, million_parameters=21.6, dim=384,
    ),
    Encoder(
        name="retccl", architecture="resnet50", download="best_ckpt.pth from github.com/Xiyue-Wang/RetCCL",
        mpp=1.0, input_px=256, input_sizes=(256, 224),  # its makers feed it 256 px, and the HRD paper 224
        licence="GPL-3.0, non-commercial", million_parameters=23.5, dim=2048, pretrained_on=_TCGA,
    ),
    Encoder(
        name="conch", architecture="vit_base_patch16_224", options={"img_size": 448}, layout="conch",
        hub="MahmoodLab/CONCH", file=_BIN, gated=True, input_px=448, patch_px=512, interpolation="bicubic",
        mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711),
        licence=_NC_ND, million_parameters=87.6, dim=512,
    ),
    Encoder(
        name="conch-v1.5", architecture="vit_large_patch16_224", options={"img_size": 448, "init_values": 1.0},
        layout="conch-v1.5", hub="MahmoodLab/conchv1_5", file="pytorch_model_vision.bin", gated=True,
        input_px=448, patch_px=512, licence=_NC_ND, million_parameters=307, dim=768,
    ),
    Encoder(
        name="gpfm", architecture="vit_large_patch14_dinov2", options=_LAYER_SCALE,
        hub="majiabo/GPFM", file="GPFM.pth", interpolation="bicubic",
        licence=_NC_ND, million_parameters=303, dim=1024, pretrained_on=_TCGA,
    ),
    Encoder(
        name="uni", architecture="vit_large_patch16_224", options=_LAYER_SCALE,
        hub="MahmoodLab/UNI", file=_BIN, gated=True,
        licence=_NC_ND, million_parameters=303, dim=1024,
    ),
    Encoder(
        name="uni2", architecture="vit_giant_patch14_224",
        options=_LAYER_SCALE | {
            "embed_dim": 1536, "depth": 24, "num_heads": 24, "mlp_ratio": 5.33334,
            "reg_tokens": 8, "no_embed_class": True, "swiglu": True,
        },
        hub="MahmoodLab/UNI2-h", file=_BIN, gated=True,
        licence=_NC_ND, million_parameters=681, dim=1536,
    ),
    Encoder(
        name="virchow", architecture="vit_huge_patch14_224",
        options=_LAYER_SCALE | {"mlp_ratio": 5.3375, "global_pool": "", "swiglu": True},
        hub="paige-ai/Virchow", file=_BIN, gated=True, pooling="cls+mean", interpolation="bicubic",
        patch_px=224, licence=_APACHE, million_parameters=631, dim=2560,
    ),
    Encoder(
        name="virchow2", architecture="vit_huge_patch14_224",
        options=_LAYER_SCALE | {"mlp_ratio": 5.3375, "reg_tokens": 4, "global_pool": "", "swiglu": True},
        hub="paige-ai/Virchow2", file=_BIN, gated=True, pooling="cls+mean", interpolation="bicubic",
        patch_px=224, licence=_NC_ND, million_parameters=631, dim=2560,
    ),
    *(
        Encoder(
            name=f"h-optimus-{number}", architecture="vit_giant_patch14_reg4_dinov2",
            options=_LAYER_SCALE | {"global_pool": "token"}, hub=f"bioptimus/H-optimus-{number}", **_BIOPTIMUS,
            licence=licence, million_parameters=1135, dim=1536,
        )
        for number, licence in enumerate([_APACHE, _NC_ND])
    ),
    Encoder(
        name="h0-mini", architecture="vit_base_patch14_reg4_dinov2",
        options=_LAYER_SCALE | {"mlp_ratio": 5.33334, "swiglu": True},
        hub="bioptimus/H0-mini", interpolation="bicubic", **_BIOPTIMUS,
        licence=_NC_ND, million_parameters=85.7, dim=768,
    ),
    Encoder(
        name="prov-gigapath", architecture="vit_giant_patch14_dinov2",
        options=_LAYER_SCALE | {"patch_size": 16, "mlp_ratio": 5.33334},
        hub="prov-gigapath/prov-gigapath", file=_BIN, gated=True, interpolation="bicubic", crop=224 / 256,
        licence="Apache-2.0 with conditions", million_parameters=1135, dim=1536,
    ),
    Encoder(
        name="phikon", architecture="vit_base_patch16_224", options={"norm_eps": 1e-12}, layout="transformers",
        hub="owkin/phikon", file=_BIN, patch_px=224,
        licence=_NON_COMMERCIAL, million_parameters=85.8, dim=768, pretrained_on=_TCGA,
    ),
    Encoder(
        name="phikon-v2", architecture="vit_large_patch16_224", options=_LAYER_SCALE, layout="transformers",
        hub="owkin/phikon-v2", patch_px=224,
        licence=_NON_COMMERCIAL, million_parameters=303, dim=1024, pretrained_on=_TCGA,
    ),
    Encoder(
        name="midnight", architecture="vit_giant_patch14_dinov2", options=_AT_224, layout="transformers",
        hub="kaiko-ai/midnight", pooling="cls+mean", patch_px=224, **_HALVES,
        licence="MIT", million_parameters=1135, dim=3072, pretrained_on=_TCGA,
    ),
    Encoder(
        name="lunit", architecture="vit_small_patch8_224", hub="1aurent/vit_small_patch8_224.lunit_dino",
        mean=(0.70322989, 0.53606487, 0.66096631), std=(0.21716536, 0.26081574, 0.20723464),
        licence=_NON_COMMERCIAL, million_parameters=21.7, dim=384, pretrained_on=_TCGA,
    ),
    *(
        Encoder(
            name=f"kaiko-{size}", architecture=architecture, options=_AT_224, **_HALVES,
            hub=f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms",
            licence=_NON_COMMERCIAL, million_parameters=parameters, dim=dim, pretrained_on=_TCGA,
        )
        for size, architecture, parameters, dim in [
            ("s8", "vit_small_patch8_224", 21.7, 384),
            ("s16", "vit_small_patch16_224", 21.7, 384),
            ("b8", "vit_base_patch8_224", 85.8, 768),
            ("b16", "vit_base_patch16_224", 85.8, 768),
            ("l14", "vit_large_patch14_reg4_dinov2", 303, 1024),
        ]
    ),
    Encoder(
        name="ctranspath", architecture="swin_tiny_patch4_window7_224", layout="ctranspath",
        download="ctranspath.pth from github.com/Xiyue-Wang/TransPath", mpp=1.0,
        licence="GPL-3.0, non-commercial", million_parameters=27.5, dim=768, pretrained_on=_TCGA,
    ),
]
# fmt: on


def _with_variants(encoder: Encoder) -> list[Encoder]:
    """Return an encoder and, if it adds the mean of its other tokens to the class token, `NAME-cls` without that."""
    if encoder.pooling != "cls+mean" or not encoder.dim:
        return [encoder]
    class_token_only = {
        "name": f"{encoder.name}-cls",
        "options": encoder.options | {"global_pool": "token"},
        "pooling": "model",
        "dim": encoder.dim // 2,
    }
    return [encoder, encoder.model_copy(update=class_token_only)]


ENCODERS = {encoder.name: encoder for record in _RECORDS for encoder in _with_variants(record)}


def find_encoder(name: str) -> Encoder:
    """Find an encoder by its name, by `timm:NAME`, or in a user's YAML record."""
    if name.lower().endswith((".yaml", ".yml")):
        path = Path(name).absolute()
        encoder = Encoder.parse(read_yaml(path), source=path)
        weights = encoder.weights and path.parent / encoder.weights.expanduser()
        return encoder.model_copy(update={"weights": weights})
    if name.startswith(TIMM_PREFIX):
        return _from_timm(name)
    if name.lower() not in ENCODERS:
        raise unknown("encoder", name, [*ENCODERS, f"{TIMM_PREFIX}NAME"])
    return ENCODERS[name.lower()]


def _from_timm(name: str) -> Encoder:
    import timm  # seconds, which the other encoders' records do not need

    model = name.removeprefix(TIMM_PREFIX)
    try:
        config = timm.models.get_pretrained_cfg(model, allow_unregistered=False)
    except RuntimeError as error:
        raise InputError(f"timm has no model {model!r}: {error} See timm.list_pretrained().") from None
    return Encoder(
        name=name,
        architecture=f"{config.architecture}.{config.tag}" if config.tag else model,
        input_px=config.input_size[-1],
        interpolation="bilinear" if config.interpolation == "bilinear" else "bicubic",
        mean=config.mean,
        std=config.std,
        licence=config.license,
    )
