"""The image towers of CONCH and CONCH v1.5: a vision transformer, and one query that pools its tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_HEADS = 8


class _Tower(nn.Module):
    dim: int

    def __init__(self, trunk: Any) -> None:
        super().__init__()
        self.trunk = trunk
        self.query = nn.Parameter(torch.empty(1, self.dim))
        self.ln_q = nn.LayerNorm(self.dim)
        self.ln_k = nn.LayerNorm(trunk.num_features)


class Conch(_Tower):
    """CONCH (Lu et al., 2024) up to `ln_contrast`, which is its authors' feature for MIL."""

    dim = 512

    def __init__(self, trunk: Any) -> None:
        super().__init__(trunk)
        width = trunk.num_features
        self.attn = nn.MultiheadAttention(self.dim, _HEADS, kdim=width, vdim=width, batch_first=True)
        self.ln_contrast = nn.LayerNorm(self.dim)

    def forward(self, images: Tensor) -> Tensor:
        """Embed normalised images, (n, 3, px, px), as (n, 512)."""
        tokens = self.ln_k(self.trunk.forward_features(images))
        query = self.ln_q(self.query).expand(len(images), 1, -1)
        return self.ln_contrast(self.attn(query, tokens, tokens, need_weights=False)[0][:, 0])


class ConchV15(_Tower):
    """The patch encoder of TITAN (Ding et al., 2024). Its pooler has no biases, and one matrix for keys and values."""

    dim = 768

    def __init__(self, trunk: Any) -> None:
        super().__init__(trunk)
        self.to_q = nn.Linear(self.dim, self.dim, bias=False)
        self.to_kv = nn.Linear(trunk.num_features, 2 * self.dim, bias=False)
        self.to_out = nn.Linear(self.dim, self.dim, bias=False)
        self.ln_contrast = nn.LayerNorm(self.dim)

    def forward(self, images: Tensor) -> Tensor:
        """Embed normalised images, (n, 3, px, px), as (n, 768)."""
        tokens = self.ln_k(self.trunk.forward_features(images))
        keys, values = self.to_kv(tokens).unflatten(-1, (2, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        query = self.to_q(self.ln_q(self.query)).view(1, _HEADS, 1, -1).expand(len(images), -1, -1, -1)
        pooled = F.scaled_dot_product_attention(query, keys, values).flatten(1)
        return self.ln_contrast(self.to_out(pooled))
