"""Published checkpoints' tensor names, translated to those of our networks."""

import re
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor
from torch.nn import functional as F

State = dict[str, Tensor]

_CONCH_V15_GRID = 14  # tokens along the side of a 224 px image

_TRANSFORMERS_NAMES = [
    (r"^(vit|dinov2)\.", ""),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.attention\.", "attn."),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense|mlp\.weights_in", "mlp.fc1"),
    (r"output\.dense|mlp\.weights_out", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
]


def translate(state: State, layout: str, trunk: Any) -> State:
    """Rename a checkpoint's tensors from `layout` to our network's names, and fit its position table to `trunk`."""
    state = {name.removeprefix("module."): tensor for name, tensor in state.items()}
    if layout == "conch":
        state = _conch(_below("visual.", state))
    elif layout == "conch-v1.5":
        state = _conch(state)
    else:
        state = {"timm": _timm, "transformers": _transformers, "ctranspath": _ctranspath}[layout](state)
        heads = trunk.pretrained_cfg.get("classifier") or ()
        heads = [heads] if isinstance(heads, str) else heads
        unused = ("mask_token", "pooler.", *(f"{head}." for head in heads))
        state = {f"trunk.{name}": tensor for name, tensor in state.items() if not name.startswith(unused)}
    if "trunk.pos_embed" in state and hasattr(trunk, "no_embed_class"):
        state["trunk.pos_embed"] = _fit_positions(state["trunk.pos_embed"], layout, trunk)
    return state


def _timm(state: State) -> State:
    """Accept timm's names, and DINOv2's training checkpoints, which have a `backbone` with its blocks in chunks."""
    if any(name.startswith("backbone.") for name in state):
        state = _below("backbone.", state)
    return {re.sub(r"^blocks\.\d+\.(\d+)\.", r"blocks.\1.", name): tensor for name, tensor in state.items()}


def _transformers(state: State) -> State:
    for pattern, replacement in _TRANSFORMERS_NAMES:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    for query in [name for name in state if ".attn.query." in name]:
        parts = [state.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        state[query.replace("query", "qkv")] = torch.cat(parts)
    return state


def _ctranspath(state: State) -> State:
    """Adapt to today's timm, which downsamples at the start of a stage and computes the masks itself."""
    return {
        re.sub(r"^layers\.(\d)\.downsample", lambda at: f"layers.{int(at[1]) + 1}.downsample", name): tensor
        for name, tensor in state.items()
        if not name.endswith(("attn_mask", "relative_position_index"))
    }


def _conch(visual: State) -> State:
    kept = {name: tensor for name, tensor in visual.items() if name.startswith(("trunk.", "ln_contrast."))}
    return kept | _below("attn_pool_contrast.", visual)


def _below(prefix: str, state: State) -> State:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _fit_positions(positions: Tensor, layout: str, trunk: Any) -> Tensor:
    """Resample a position table trained at another image size, the way that its own library does."""
    if layout == "conch-v1.5":
        return _conch_v15_positions(positions, trunk.patch_embed.grid_size[0])
    return resample_abs_pos_embed(
        positions,
        new_size=list(trunk.patch_embed.grid_size),
        num_prefix_tokens=0 if trunk.no_embed_class else trunk.num_prefix_tokens,
        interpolation="bilinear" if layout == "conch" else "bicubic",
        antialias=layout == "timm",
    )


def _conch_v15_positions(positions: Tensor, side: int) -> Tensor:
    """Resample as its makers do: to 224 px as they load the table, and to the image each time that they run it."""
    positions = resample_abs_pos_embed(positions, [_CONCH_V15_GRID] * 2, interpolation="bilinear", antialias=False)
    if side == _CONCH_V15_GRID:
        return positions
    grid = positions[:, 1:].unflatten(1, (_CONCH_V15_GRID, _CONCH_V15_GRID)).permute(0, 3, 1, 2)
    # The 0.1 is DINO's guard against rounding down. It also shifts where the table is sampled.
    stretched = F.interpolate(grid, scale_factor=(side + 0.1) / _CONCH_V15_GRID, mode="bicubic")
    return torch.cat([positions[:, :1], stretched.flatten(2).transpose(1, 2)], dim=1)
