"""Finding, fetching and loading an encoder's weights: strictly, and without running anything in the file."""

import hashlib
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors.torch
import timm
import torch
from huggingface_hub import errors

from slidelake._util.console import log
from slidelake.encoders.catalogue import ENCODERS, TIMM_PREFIX
from slidelake.encoders.layouts import State, translate
from slidelake.encoders.networks import empty_network
from slidelake.encoders.record import Encoder
from slidelake.errors import InputError, SlidelakeError, some

_WRAPPERS = ("state_dict", "teacher", "model")
_WHERE_TO_GIVE = "with --weights of embed or predict, or as `weights` in a study or an encoder's YAML record"


@dataclass(frozen=True)
class Weights:
    """An encoder's checked weights, and the length of its vectors."""

    arrays: dict[str, np.ndarray]
    """Named as the network names them. NumPy, because Ray shares it between processes without copies."""
    digest: str  # A hash of the tensors' values, and so the same in any file format.
    dim: int


def load_weights(encoder: Encoder) -> Weights:
    """Load an encoder's checkpoint, and refuse it unless it fits the network exactly."""
    network = _empty(encoder)
    if encoder.name.startswith(TIMM_PREFIX) and not encoder.weights:
        source = encoder.name
        published = _from_timm(encoder)
    else:
        path = checkpoint_path(encoder)
        source = str(path)
        published = _read(path)
    published = {name: value.float() if value.is_floating_point() else value for name, value in published.items()}
    try:
        state = translate(published, encoder.layout, network.trunk)
        missing, unexpected = network.load_state_dict(state, strict=False, assign=True)
        problem = f"it lacks {some(missing, 3)}" if missing else unexpected and f"it adds {some(unexpected, 3)}"
    except (RuntimeError, LookupError) as error:
        problem = some(str(error).split("\n\t")[1:] or [error], 1)
    if problem:
        raise InputError(f"{source} does not hold weights for {encoder.name}: {problem}. Give its own checkpoint.")
    arrays = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    if not_finite := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise InputError(
            f"{source} holds values that are not finite, in {some(not_finite, 3)}. Use another checkpoint."
        )
    if encoder.name not in ENCODERS:
        _try_out(network, encoder)
    return Weights(arrays, _digest(published), network.dim)


def random_weights(encoder: Encoder) -> Weights:
    """Make up weights for trials and timings. They are of the usual sizes, since a GPU multiplies zeros faster."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = _empty(encoder)

    def values(number: int, named: tuple[str, torch.Tensor]) -> np.ndarray:
        name, tensor = named
        if not tensor.is_meta:
            return tensor.numpy()
        centre = 0.2 if name.endswith("gamma") else float(tensor.ndim == 1 and name.endswith("weight"))
        return torch.empty(tensor.shape).normal_(centre, 0.02, generator=torch.Generator().manual_seed(number)).numpy()

    state = network.state_dict()
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        arrays = dict(zip(state, threads.map(values, range(len(state)), state.items()), strict=True))
    return Weights(arrays, "random", network.dim)


def _empty(encoder: Encoder) -> Any:
    try:
        return empty_network(encoder)
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        raise InputError(f"timm cannot build {encoder.name}: {error}. Check its architecture.") from None


@torch.inference_mode()
def _try_out(network: Any, encoder: Encoder) -> None:
    try:
        network.eval()(torch.zeros(1, 3, encoder.input_px, encoder.input_px)).view(1, network.dim)
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise InputError(
            f"{encoder.name} does not turn a {encoder.input_px} px patch into one vector: {error} "
            "Check its input_px, options and pooling."
        ) from None


def _read(path: Path) -> State:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError, OSError, LookupError):
        raise InputError(
            f"{path} is damaged, or holds Python objects besides tensors, which are never loaded. "
            "Download it again, or save its state_dict alone."
        ) from None
    for wrapper in _WRAPPERS:
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    tensors = content.items() if isinstance(content, dict) else ()
    return {name: tensor.detach() for name, tensor in tensors if isinstance(tensor, torch.Tensor)}


def _from_timm(encoder: Encoder) -> State:
    try:
        return timm.create_model(encoder.architecture, pretrained=True, num_classes=0).state_dict()
    except (OSError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        remedy = f"Give its checkpoint {_WHERE_TO_GIVE}."
        raise SlidelakeError(f"timm could not fetch {encoder.architecture}: {cause} {remedy}") from None


def _digest(state: State) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(state.items()):
        if tensor.is_floating_point():
            digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


def checkpoint_path(encoder: Encoder) -> Path:
    """Return the local file of an encoder's checkpoint, fetching it from the hub if it is not in the cache."""
    if encoder.weights:
        if not encoder.weights.is_file():
            raise InputError(f"The weights file {encoder.weights} is not there. Give its place {_WHERE_TO_GIVE}.")
        return encoder.weights
    if not encoder.hub:
        source = encoder.download or "its checkpoint"
        raise InputError(f"{encoder.name} is not on the hub. Download {source} and give it {_WHERE_TO_GIVE}.")
    # Asking the hub each time would stall an offline node, and could swap the weights under a cohort.
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(encoder.hub, encoder.file), str):
        return Path(cached)
    log.info("Fetching %s from %s.", encoder.file, encoder.hub)
    page = f"https://huggingface.co/{encoder.hub}"
    access = f"Ask for access at {page}, then log in with `hf auth login` or set HF_TOKEN."
    try:
        return Path(huggingface_hub.hf_hub_download(encoder.hub, encoder.file))
    except errors.GatedRepoError:
        raise InputError(f"{encoder.name} is gated. {access}") from None
    except Exception as error:  # a broken transfer raises whatever the hub's HTTP client of the day does
        raise SlidelakeError(
            f"{encoder.file} could not be fetched from {page} ({type(error).__name__}). "
            + (f"{access} " if encoder.gated else "")
            + "Offline, run `slidelake fetch` on a machine that shares this one's model cache, "
            + f"or give the file {_WHERE_TO_GIVE}."
        ) from None
