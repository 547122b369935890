"""A Zarr folder whose chunks are safe to decode. This module needs the optional zarr."""

import struct
from typing import Any

from typing_extensions import override
from zarr.abc.buffer import Buffer
from zarr.storage import LocalStore

_BLOSC_HEADER = struct.Struct("<2s2xI4xI")  # the format's versions, and the decoded and the stored length
_BLOSC_VERSIONS = b"\x02\x01"


class CheckedStore(LocalStore):
    """A store that refuses a Blosc chunk that is cut short. Blosc would read past its end, and may crash."""

    @override
    async def get(self, key: str, *args: Any, **options: Any) -> Buffer | None:
        chunk = await super().get(key, *args, **options)
        if chunk is not None and len(chunk) >= _BLOSC_HEADER.size:
            versions, decoded, stored = _BLOSC_HEADER.unpack(chunk[: _BLOSC_HEADER.size].to_bytes())
            if versions == _BLOSC_VERSIONS and len(chunk) < stored <= decoded + _BLOSC_HEADER.size:
                raise ValueError(f"the chunk {key} is cut short")
        return chunk
