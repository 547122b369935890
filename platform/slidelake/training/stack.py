"""Several fits' networks, run as one computation."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from slidelake._util.onednn import use_onednn
from slidelake.models.bag import Bag
from slidelake.models.network import Network
from slidelake.models.noise import spawn
from slidelake.training.bags.pool import Pool
from slidelake.training.bags.sampling import Bagging

_EVALUATED_VALUES = {"cpu": 1 << 20, "cuda": 1 << 27}

# Fused attention has no rule for vmap, so it runs fit by fit: no slower, as each call fills the device.
warnings.filterwarnings("ignore", message="There is a performance drop because we have not yet implemented")


class Stack:
    """The networks of several fits, which have the same shape. Row i of `weights` holds all of fit i's parameters."""

    def __init__(self, networks: Sequence[Network], device: torch.device) -> None:
        self._template = copy.deepcopy(networks[0]).to(device)
        # vmap's gradient of a linear layer comes out transposed, so store the weight so too and spare a copy.
        modules = dict(self._template.named_modules())
        linear = {f"{path}.weight" for path, module in modules.items() if isinstance(module, torch.nn.Linear)}
        self._transposed = linear if len(networks) > 1 else set()
        if len(networks) == 1 and device.type == "cpu":
            use_onednn(self._template)
        stacked = {
            name: self._stored(name, torch.stack([network.get_parameter(name).detach() for network in networks]))
            for name, _ in self._template.named_parameters()
        }
        self.weights = torch.cat([tensor.reshape(len(networks), -1) for tensor in stacked.values()], dim=1).to(device)
        # Views, so that a step copies nothing in and the optimiser sees one flat row per fit.
        parts = self.weights.split([tensor[0].numel() for tensor in stacked.values()], dim=1)
        self.parameters = {
            name: self._stored(name, part.view(tensor.shape)).requires_grad_()
            for (name, tensor), part in zip(stacked.items(), parts, strict=True)
        }
        self._buffers = {
            name: torch.stack([network.get_buffer(name) for network in networks]).to(device)
            for name, _ in self._template.named_buffers()
        }
        paths = (name.rpartition(".") for name in [*self.parameters, *self._buffers])
        self._slots = [(vars(modules[path]), attribute) for path, _, attribute in paths]

    def __len__(self) -> int:
        return len(self.weights)

    def _stored(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.mT if name in self._transposed else tensor

    def __call__(self, bag: Bag) -> tuple[Tensor, Tensor]:
        """Run `Network.forward` for every fit. The bag and the results have a leading axis of fits."""
        tensors = [*self.parameters.values(), *self._buffers.values()]
        if len(self) > 1:
            # Under vmap, a GPU's fused attention does not see that gradients are wanted, and keeps too little for them.
            with sdpa_kernel(SDPBackend.MATH) if self.weights.is_cuda else nullcontext():
                return torch.vmap(self._forward_one)(tensors, bag)
        outputs, embedding = self._forward_one(
            [part.squeeze(0) for part in tensors], Bag(*(part.squeeze(0) for part in bag))
        )
        return outputs[None], embedding[None]

    def _forward_one(self, tensors: list[Tensor], bag: Bag) -> tuple[Tensor, Tensor]:
        # An instance attribute hides the template's own weight. `functional_call` would put that weight back on
        # return, and the parts of a large bag that `in_parts` computes again for the gradient would then read it.
        for (attributes, name), tensor in zip(self._slots, tensors, strict=True):
            attributes[name] = tensor
        return self._template(bag)

    def gradients(self, loss: Tensor, out: Tensor) -> None:
        """Write the gradient of `loss` to `out`, which has the shape of `weights`."""
        gradients = torch.autograd.grad(loss, list(self.parameters.values()), materialize_grads=True)
        rows = [tensor.reshape(len(self), -1) for tensor in map(self._stored, self.parameters, gradients)]
        torch.cat(rows, dim=1, out=out)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Put the networks in training mode for the length of a `with` block."""
        self._template.train()
        yield
        self._template.eval()

    def state(self, fit: int) -> dict[str, Tensor]:
        """Return a copy of one fit's state dictionary, on the CPU."""
        return {
            name: tensor[fit].detach().cpu().clone(memory_format=torch.contiguous_format)
            for name, tensor in (self.parameters | self._buffers).items()
        }

    def predict(self, pool: Pool, bagging: Bagging) -> tuple[Tensor, Tensor]:
        """Return each fit's outputs and embeddings for all the pool's patients, as (fits, patients, ...)."""
        everyone = np.tile(np.arange(len(pool.lengths)), (len(self), 1))
        # Where every bag is whole, one draw is as good as several, unless the model itself is random.
        alike = pool.sampler(bagging).whole and not self._template.aggregator.is_random
        draws = 1 if alike or bagging.bag_size == "all" else bagging.evaluation_bags
        return self.evaluate(pool, everyone, bagging, draws=draws)

    @torch.no_grad()
    def evaluate(self, pool: Pool, patients: np.ndarray, bagging: Bagging, *, draws: int = 1) -> tuple[Tensor, Tensor]:
        """Return the outputs and embeddings for (fits, n) patients, each as the mean over `draws` seeded bags."""
        self._template.eval()
        lengths = pool.sampler(bagging).lengths[patients]
        order = np.argsort(-lengths, axis=1, kind="stable")  # like sizes together, to pad little
        ordered = np.take_along_axis(patients, order, 1)
        widths = np.take_along_axis(lengths, order, 1).max(axis=0)
        keys = spawn(torch.zeros((), dtype=torch.int32), 0, draws)
        parts = []
        start = 0
        while start < len(widths):
            count = _EVALUATED_VALUES[pool.device.type] // (len(self) * widths[start] * max(pool.dim, 256))
            count = max(1, min(count, len(widths) - start))
            # As many batches of this size as pad no bag to more than twice its length.
            steps = max(1, int((widths[start:] * 2 >= widths[start]).sum()) // count)
            batches = ordered[:, start : start + steps * count].reshape(len(self), steps, count).swapaxes(0, 1)
            start += steps * count
            repeated = np.repeat(batches, draws, axis=0)
            bags = pool.bags(repeated, keys.repeat(steps)[:, None, None].expand(repeated.shape), bagging)
            results = [torch.cat(self(bag), dim=-1) for bag in bags]
            parts += torch.stack(results).unflatten(0, (steps, draws)).mean(1).unbind()
        together = torch.cat(parts, dim=1)
        places = torch.from_numpy(order.argsort(axis=1)).to(pool.device)
        restored = together.gather(1, places[..., None].expand_as(together))
        width = self.parameters["head.bias"].shape[1]
        return restored[..., :width], restored[..., width:]
