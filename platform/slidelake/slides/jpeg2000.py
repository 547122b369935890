"""What a JPEG 2000 codestream says of its colours, and decoding it at reduced scale.

No binding both reduces resolution and releases the GIL. But where the coarse resolutions come first in a
codestream, its start is the codestream of a smaller image: only the header has to say so.
"""

import struct

from slidelake.slides.jpeg import read_segments

_SIZ = 0xFF51  # the markers of ITU-T T.800, annex A
_COD = 0xFF52
_QCD = 0xFF5C
_COM = 0xFF64
_SOT = 0xFF90
_JP2_SIGNATURE = b"jP  "


def is_jp2(data: bytes) -> bool:
    """Say whether the data are a whole JP2 file, and not a bare codestream."""
    return data[4:8] == _JP2_SIGNATURE


def decodes_to_rgb(data: bytes) -> bool:
    """Say whether the stream tells the decoder how to make RGB. If not, its components come out as they are."""
    header = dict(read_segments(data, _SOT)[0])
    return is_subsampled(data) or header.get(_COD, b"")[4:5] == b"\x01"  # a multiple component transform


def is_subsampled(data: bytes) -> bool:
    """Say whether the colours are subsampled. OpenJPEG takes those for YCbCr, and converts them."""
    return dict(read_segments(data, _SOT)[0]).get(_SIZ, b"")[40:41] > b"\x01"  # the second component's XRsiz


def droppable_resolutions(data: bytes) -> int:
    """Count how many times `drop_resolutions` can halve this codestream's image."""
    segments, body = read_segments(data, _SOT)
    header = dict(segments)
    if header.keys() - {_COM} != {_SIZ, _COD, _QCD} or data[body + 12 : body + 14] != b"\xff\x93":
        return 0
    width, height, left, top, tile_width, tile_height = struct.unpack_from(">6I", header[_SIZ], 2)
    _, progression, layers, _, levels = struct.unpack_from(">BBHBB", header[_COD])
    one_tile = left == top == 0 and tile_width >= width and tile_height >= height
    coarse_first = progression in (1, 2) or (progression == 0 and layers == 1)
    return levels if one_tile and coarse_first else 0


def drop_resolutions(data: bytes, count: int) -> bytes:
    """Rewrite a codestream's header so that it decodes to an image that is halved `count` times."""
    if droppable_resolutions(data) < count:
        raise ValueError("this tile is coded unlike the others")
    segments, body = read_segments(data, _SOT)
    header = {marker: bytearray(content) for marker, content in segments}
    sizes = struct.unpack_from(">6I", header[_SIZ], 2)
    struct.pack_into(">6I", header[_SIZ], 2, *(-(-size >> count) for size in sizes))
    header[_COD][5] -= count
    del header[_COD][11 + header[_COD][5] :]  # precinct sizes, where there are any: one per resolution
    bytes_per_subband = (1, 0, 2)[header[_QCD][0] & 0x1F]
    del header[_QCD][len(header[_QCD]) - 3 * count * bytes_per_subband :]
    rewritten = (struct.pack(">HH", marker, len(content) + 2) + content for marker, content in header.items())
    return data[:2] + b"".join(rewritten) + data[body:]
