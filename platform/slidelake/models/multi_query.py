"""The layers of PathoHR's encoder. `bias`, (windows, tokens), is added to each key's attention logit."""

from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

HEADS = 8


class MultiQuery(nn.Module):
    """Attention in which all the query heads share one key and one value (Shazeer, 2019)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width // HEADS)
        self.out = nn.Linear(width, width)

    def forward(self, normed: Tensor, bias: Tensor) -> Tensor:
        """Attend within each window. The input and the result are (windows, tokens, width)."""
        q, k, v = self._project(normed)
        mixed = F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], bias[:, None, None])
        return self.out(mixed.reshape(normed.shape))

    def of_first_token(self, normed: Tensor, bias: Tensor) -> Tensor:
        """Return the first token's attention to the other tokens, averaged over the heads."""
        q, k, _ = self._project(normed)
        logits = q[:, :HEADS] @ k[:, 1:].mT * k.shape[-1] ** -0.5
        return (logits + bias[:, None, 1:]).softmax(-1).mean(1)

    def _project(self, normed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k, v = self.key_value(normed).chunk(2, dim=-1)
        return self.query(normed).reshape(len(normed), -1, k.shape[-1]), k, v  # the heads, as more queries


class Mix(nn.Module):
    """The layer in lines 8 to 10 of PathoHR's Algorithm 1: x + MQA(LN x) + Linear(LN x)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = MultiQuery(width)
        self.linear = nn.Linear(width, width)

    @override
    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        normed = self.norm(tokens)
        return tokens + self.attention(normed, bias) + self.linear(normed)


class Block(nn.Module):
    """A transformer block: u = x + MQA(LN x);  y = u + FFN(LN u). Without `residual`, neither x nor u is added."""

    def __init__(self, width: int, *, residual: bool) -> None:
        super().__init__()
        self.residual = residual
        self.norm = nn.LayerNorm(width)
        self.attention = MultiQuery(width)
        self.ffn = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        )

    @override
    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        attended = self.attention(self.norm(tokens), bias)
        if not self.residual:
            return self.ffn(attended)
        tokens = tokens + attended
        return tokens + self.ffn(tokens)
