"""The SuRe Transformer as its paper's code computes it: one bag, every pair's logit, and a mask."""

import torch
from torch.nn import functional as F


def ring_masks(positions, outermost=1.0):
    """(3, n, n): who lies in each patch's near, middle and far ring."""
    places = torch.stack([positions[:, 1] + 1.1 * positions[:, 0], positions[:, 2]], dim=1)
    places = places / places.amax(0).clamp(min=1e-9)
    distances = torch.cdist(places, places, compute_mode="donot_use_mm_for_euclid_dist")
    quantiles = distances.new_tensor([0.33, 0.66, outermost])
    near, middle, far = distances <= distances.quantile(quantiles, dim=1, keepdim=True)
    return torch.stack([near, middle & ~near, far & ~middle])


def best_in_rings(rings):
    def select(logits):
        selected = torch.zeros_like(logits, dtype=torch.bool)
        for ring, count in zip(rings, (4, 2, 1), strict=True):
            best = logits.masked_fill(~ring, -torch.inf).topk(min(count, len(ring))).indices
            selected |= torch.zeros_like(selected).scatter(-1, best, True) & ring
        return selected

    return select


def embed(model, features, select):
    """With `model`'s weights. `select` takes a layer's (heads, n, n) logits and says which pairs attend."""
    tokens = torch.cat([model.cls[None], model.encode(features).relu()])
    for block in model.blocks:
        q, k, v = block.qkv(block.norm(tokens)).view(len(tokens), 3, block.heads, 64).permute(1, 2, 0, 3)
        logits = q @ k.mT / 8
        allowed = F.pad(select(logits[:, 1:, 1:].detach()), (1, 0, 1, 0), value=True)
        mixed = logits.masked_fill(~allowed, -torch.inf).softmax(-1) @ v
        tokens = tokens + block.out(mixed.transpose(0, 1).flatten(1))
        tokens = tokens + block.mlp(tokens)
    return model.norm(tokens[0])
