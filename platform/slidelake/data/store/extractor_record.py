"""The fields of the JSON record that says how an extractor's vectors were made.

Records are digested and exported exactly as they were stored, so these types describe them and never convert them.
"""

from typing import NotRequired, TypedDict


class Method(TypedDict, total=False):
    """Everything that vectors must have in common to share an extractor's name.

    An embedded extractor has every key of `Extractor.method`, of which these are the ones read by name.
    An imported one has what its files state, or None: `encoder`, `patch_px`, `patch_um` and `magnification`.
    """

    mpp: float
    patch_px: int | None
    encoder: str | None
    patch_um: float | None
    magnification: float | None


class _Encoder(TypedDict):
    name: str
    pretrained_on: list[str]


class _Recipe(TypedDict):
    tissue: str
    stain: str


class _Extractor(TypedDict):
    """An `Extractor` as JSON. To read its other fields, validate it as one."""

    encoder: _Encoder
    recipe: _Recipe


class ExtractorRecord(TypedDict):
    """The `record` column of `extractors`. An imported extractor has only `method`."""

    method: Method
    extractor: NotRequired[_Extractor]
    weights_stamp: NotRequired[str | None]
    """This tells whether a local weights file has changed, without reading it."""
