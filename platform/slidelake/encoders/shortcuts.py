"""Rewrites that give the same vectors in less time."""

import itertools
from typing import Any

import torch
from timm.layers import Attention, GluMlp
from timm.models import ResNet, VisionTransformer
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

_ALIGNMENT = 64


def take_shortcuts(network: Any) -> None:
    """Fold a ResNet's batch norms, or compute a transformer's last block for the class token alone, in place."""
    trunk = network.trunk
    if type(trunk) is ResNet:
        _fold_batch_norms(trunk)
    elif type(trunk) is VisionTransformer and getattr(network, "pooling", None) == "model":
        last = trunk.blocks[-1]
        plain = type(last) is Block and type(last.attn) is Attention and getattr(last.attn, "gate", None) is None
        if trunk.global_pool == "token" and plain:
            trunk.blocks[-1] = _ClassTokenBlock(last)


def align_widths(network: Any) -> None:
    """Widen gated layers with units that stay at zero: a GPU multiplies odd widths, such as Virchow2's, slowly."""
    for layer in network.modules():
        if type(layer) is GluMlp and type(layer.fc1) is nn.Linear and type(layer.norm) is nn.Identity:
            first = layer.fc1
            second = layer.fc2
            extra = -second.weight.shape[1] % _ALIGNMENT
            for name, values in list(first.named_parameters()):  # its two halves are the gates and the values
                halves = [torch.cat([half, half.new_zeros(extra, *half.shape[1:])]) for half in values.chunk(2)]
                setattr(first, name, nn.Parameter(torch.cat(halves), requires_grad=False))
            second.weight = nn.Parameter(F.pad(second.weight, (0, extra)), requires_grad=False)
            first.out_features = len(first.weight)
            second.in_features = len(first.weight) // 2


def _fold_batch_norms(resnet: ResNet) -> None:
    # In this family a normalisation is always declared straight after the convolution that it follows.
    for parent in list(resnet.modules()):
        for (name, conv), (next_name, norm) in itertools.pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, next_name, nn.Identity())


class _ClassTokenBlock(nn.Module):
    """A transformer's last block, computed for the one token that is read out."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor) -> Tensor:
        block = self.block
        attention = self.block.attn
        qkv = attention.qkv(block.norm1(tokens)).unflatten(-1, (3, attention.num_heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(attention.q_norm(query[:, :, :1]), attention.k_norm(key), value)
        token = tokens[:, :1] + block.ls1(attention.proj(attention.norm(mixed.transpose(1, 2).flatten(2))))
        return token + block.ls2(block.mlp(block.norm2(token)))
