"""Which cells of a column mean that there is no value."""

import re

import pyarrow as pa
import pyarrow.compute as pc

_DASHES = ["-", "−", "–", "—", "－"]
_WORDS = ["", "--", "'--", ".", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "#na", "#value!", "#div/0!"]
_WORDS += [f"[{why}]" for why in ("not available", "not applicable", "not evaluated", "unknown", "discrepancy")]
_SIGNS = re.compile(r"([1-4]? ?\(?(\++|\+/?[-−–]|[-−–]/?\+|±)\)?|\+[1-4])( ?\(.*| [^\W\d].*)?")
"""How a stain is scored: `+`, `+++`, `2+`, `+2`, `(+)` or `+/-`, perhaps with a remark, as in `+ (80%)` or `+ weak`."""


def without_missing(cells: pa.Array) -> pa.Array:
    """A dash is a negative result in a column that has positive ones, and may be one in a column of nothing else."""
    values = _without(cells, _WORDS)
    if not _among(values, _DASHES).true_count or is_only_dashes(values) or has_signs(values):
        return values
    return _without(values, _DASHES)


def as_identifiers(cells: pa.Array) -> list[str | None]:
    return _without(cells, _WORDS + _DASHES).to_pylist()


def has_signs(values: pa.Array) -> bool:
    if values.type != pa.string():
        return False
    signed = values.filter(pc.match_substring_regex(values, "[+＋±]")).unique()
    return any(map(_SIGNS.fullmatch, pc.utf8_normalize(signed, "NFKC").to_pylist()))


def is_only_dashes(values: pa.Array) -> bool:
    return values.type == pa.string() and _among(values, _DASHES).true_count == len(values) - values.null_count > 0


def _among(cells: pa.Array, words: list[str]) -> pa.Array:
    return pc.is_in(pc.ascii_lower(cells), pa.array(words, pa.string()))


def _without(cells: pa.Array, words: list[str]) -> pa.Array:
    found = _among(cells, words)
    return pc.if_else(found, pa.scalar(None, pa.string()), cells) if found.true_count else cells
