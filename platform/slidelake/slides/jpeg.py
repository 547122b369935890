"""What a JPEG says of its colours, and joining JPEG tiles into one tall JPEG, so that a single call decodes them all.

Every call to a decoder hands Python's lock to another thread and waits to get it back. With a call for each tile,
those waits limit how many threads are of use. A restart marker (ITU-T T.81, annex E) resets the decoder just as
the start of a file does, so tiles that are joined by such markers keep their exact pixels.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

_BASELINE_FRAME = 0xFFC0
_RESTART_INTERVAL = 0xFFDD
_SCAN = 0xFFDA
_FRAMES = (_BASELINE_FRAME, 0xFFC1, 0xFFC2)
_JFIF = 0xFFE0
_ADOBE = 0xFFEE
_FIRST_RESTART = 0xFFD0
_END = b"\xff\xd9"
_LARGEST = 65_500  # of a height or a restart interval


class _Layout(NamedTuple):
    """Where the parts of a baseline JPEG begin, and how its pixels are grouped."""

    frame: int
    scan: int
    data: int
    width: int
    height: int
    subsampling: tuple[int, int]  # How many pixels share a colour sample, across and down.

    @property
    def coded_units(self) -> int:
        return self.width // (8 * self.subsampling[0]) * (self.height // (8 * self.subsampling[1]))


def read_segments(data: bytes, until: int = _SCAN) -> tuple[list[tuple[int, bytes]], int]:
    """Return the markers before `until`, each with its content, and where they end. JPEG 2000's are laid out alike."""
    segments = []
    position = 2
    while (marker := int.from_bytes(data[position : position + 2])) != until and marker > 0xFF00:
        end = position + 2 + int.from_bytes(data[position + 2 : position + 4])
        segments.append((marker, data[position + 4 : end]))
        position = end
    return segments, position


def is_ycbcr(tile: bytes) -> bool | None:
    """Say whether the stream holds YCbCr rather than RGB, or return None if it does not tell for certain."""
    segments = dict(read_segments(tile)[0])
    if (adobe := segments.get(_ADOBE, b"")).startswith(b"Adobe"):
        return adobe[11:12] != b"\x00"
    components = next((segments[frame][6:] for frame in _FRAMES if frame in segments), b"")
    if components[0::3] == b"RGB":
        return False
    return True if len(set(components[1::3])) > 1 else None  # only colour differences are ever subsampled


def has_jfif(tile: bytes) -> bool:
    """Say whether a JPEG starts with a JFIF marker. That implies YCbCr, but some writers put it on every JPEG."""
    return tile[2:4] == _JFIF.to_bytes(2)


def _read_layout(tile: bytes) -> _Layout | None:
    """Read a baseline JPEG in one scan, of whole coded units and with no restarts. Any other gives None."""
    starts = {}
    position = 2
    while _SCAN not in starts and position + 4 <= len(tile):
        marker, length = struct.unpack_from(">HH", tile, position)
        starts[marker] = position
        position += 2 + length
    if _RESTART_INTERVAL in starts or not {_BASELINE_FRAME, _SCAN} <= starts.keys() or position > len(tile):
        return None
    frame = starts[_BASELINE_FRAME]
    scan = starts[_SCAN]
    if position - scan != 14 or frame + 19 > scan:  # the lengths of these segments for three components
        return None
    height, width, luma, blue, red = struct.unpack_from(">HH2xB2xB2xB", tile, frame + 5)
    across, down = divmod(luma, 16)
    if not (blue == red == 0x11 and across and down) or width % (8 * across) or height % (8 * down):
        return None
    layout = _Layout(frame, scan, position, width, height, (across, down))
    return layout if layout.coded_units <= _LARGEST else None


def can_join(tile: bytes, factor: int) -> bool:
    """Say whether tiles like this keep their exact pixels when joined and decoded at 1 / `factor` of their size."""
    if (layout := _read_layout(tile)) is None:
        return False
    # Colours that are interpolated between rows would bleed into the next tile. A reduced 4:2:0 decode needs none.
    return layout.subsampling[1] == 1 or (layout.subsampling == (2, 2) and factor > 1)


def join(tiles: Sequence[bytes]) -> bytes:
    """Make one JPEG that shows the tiles from top to bottom. Raises ValueError unless they are coded alike."""
    tiles = [tile.removesuffix(b"\0") for tile in tiles]  # DICOM pads a frame to an even length
    first = tiles[0]
    if (layout := _read_layout(first)) is None or layout.height * len(tiles) > _LARGEST:
        raise ValueError("these tiles cannot be joined")
    header = first[: layout.data]
    if not all(tile.startswith(header) and tile.endswith(_END) for tile in tiles):
        raise ValueError("these tiles are not coded alike")
    parts = [
        first[: layout.frame + 5],
        struct.pack(">H", layout.height * len(tiles)),
        first[layout.frame + 7 : layout.scan],
        struct.pack(">HHH", _RESTART_INTERVAL, 4, layout.coded_units),
        first[layout.scan : layout.data],
    ]
    return with_restarts(b"".join(parts), [tile[layout.data : -2] for tile in tiles])


def with_restarts(header: bytes, intervals: Sequence[bytes]) -> bytes:
    """Make a JPEG from its header and the coded data of its restart intervals."""
    parts = [header]
    for number, interval in enumerate(intervals):
        parts += [interval, struct.pack(">H", _FIRST_RESTART + number % 8)]
    return b"".join([*parts[:-1], _END])


def ends_interval(marker: bytes) -> bool:
    """Say whether two bytes are a restart marker or the end of the image."""
    return marker == _END or 0 <= int.from_bytes(marker) - _FIRST_RESTART < 8


def with_height(header: bytes, height: int) -> bytes:
    """Return a JPEG's header with another height in its frame."""
    position = 2
    for marker, content in read_segments(header)[0]:
        if marker in _FRAMES:
            return header[: position + 5] + struct.pack(">H", height) + header[position + 7 :]
        position += 4 + len(content)
    raise ValueError("a JPEG has no frame header")
