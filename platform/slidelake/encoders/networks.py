"""Building an encoder's network: normalised (n, 3, px, px) images in, (n, dim) vectors out."""

import functools
from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.layers import SwiGLUPacked
from torch import Tensor, nn

from slidelake.encoders.conch import Conch, ConchV15
from slidelake.encoders.record import Encoder

_TOWERS = {"conch": Conch, "conch-v1.5": ConchV15}


def empty_network(encoder: Encoder) -> nn.Module:
    """Build the network without meaningful weights, and with none at all where that saves seconds."""
    options: dict[str, Any] = dict(encoder.options)
    if options.pop("swiglu", False):
        options |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    if "norm_eps" in options:
        options["norm_layer"] = functools.partial(nn.LayerNorm, eps=options.pop("norm_eps"))
    if encoder.layout == "ctranspath":
        options["embed_layer"] = _ConvolutionalStem
    # Other families compute buffers that checkpoints do not hold.
    plain_vit = timm.models.is_model_in_modules(encoder.architecture, ["vision_transformer"])
    if plain_vit:
        options["weight_init"] = "skip"  # slow even where there is nothing to fill
    with torch.device("meta" if plain_vit else "cpu"):
        trunk = timm.create_model(encoder.architecture, num_classes=0, **options)
        return _TOWERS[encoder.layout](trunk) if encoder.layout in _TOWERS else _Pooled(trunk, encoder.pooling)


def build_network(encoder: Encoder, state: Mapping[str, Tensor]) -> nn.Module:
    """Build the network for inference. It uses the tensors of `state` without copying them."""
    network = empty_network(encoder)
    network.load_state_dict(state, strict=True, assign=True)
    return network.eval().requires_grad_(False)


class _Pooled(nn.Module):
    def __init__(self, trunk: Any, pooling: str) -> None:
        super().__init__()
        self.trunk = trunk
        self.pooling = pooling
        self.dim = trunk.head_hidden_size if pooling == "model" else 2 * trunk.num_features

    def forward(self, images: Tensor) -> Tensor:
        if self.pooling == "model":
            return self.trunk(images)
        tokens = self.trunk.forward_features(images)
        return torch.cat([tokens[:, 0], tokens[:, self.trunk.num_prefix_tokens :].mean(dim=1)], dim=1)


class _ConvolutionalStem(nn.Module):
    """CTransPath's replacement for Swin's patch embedding (Wang et al., 2022)."""

    def __init__(self, *, img_size: tuple[int, int], embed_dim: int, **_: Any) -> None:
        super().__init__()
        self.grid_size = (img_size[0] // 4, img_size[1] // 4)
        layers: list[nn.Module] = []
        for inputs, outputs in [(3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)]:
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = nn.LayerNorm(embed_dim)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.proj(images).permute(0, 2, 3, 1))
