"""Finding an encoder's checkpoint, and fetching it once."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from slidelake._util.console import log
from slidelake.encoders.record import Encoder
from slidelake.errors import InputError, SlidelakeError

WHERE_TO_GIVE = "with --weights of embed or predict, or as `weights` in a study or an encoder's YAML record"


def checkpoint_path(encoder: Encoder) -> Path:
    if encoder.weights:
        if not encoder.weights.is_file():
            raise InputError(f"The weights file {encoder.weights} is not there. Give its place {WHERE_TO_GIVE}.")
        return encoder.weights
    if not encoder.hub:
        source = encoder.download or "its checkpoint"
        raise InputError(f"{encoder.name} is not on the hub. Download {source} and give it {WHERE_TO_GIVE}.")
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
            + f"or give the file {WHERE_TO_GIVE}."
        ) from None
