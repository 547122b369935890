"""What MLflow calls each number. Users name the classes and the external sets, so plain names may clash."""

import re
from collections import defaultdict
from collections.abc import Iterable

from slidelake._util.settings import digest

Measure = tuple[str, str]
"""A split and a metric."""

ENDS = {"value": "", "low": "_low", "high": "_high"}
SCOPES = {"pooled": "", "median": "_median_of_fits"}
"""What is added to a measure's name for each column of `metrics`, and for each scope that is logged."""

_SUFFIXES = {scope + end for scope in SCOPES.values() for end in ENDS.values()} - {""}
_LONGEST = 200  # MLflow takes 250 characters, with `fit/` and the suffixes


def metric_names(measures: Iterable[Measure]) -> dict[Measure, str]:
    """Names that stay distinct whatever suffixes are added: `SET.NAME` where that is clear, or `SET/NAME/value`."""
    claims: dict[str, list[Measure]] = defaultdict(list)
    for measure in dict.fromkeys(measures):
        claims[re.sub(r"[^\w.-]|\.\.+|^\.", "_", _plain(measure))].append(measure)
    taken = {name + suffix for name in claims for suffix in _SUFFIXES}
    names: dict[Measure, str] = {}
    for name, claimants in claims.items():
        rightful = [measure for measure in claimants if _plain(measure) == name] or claimants
        is_clear = len(rightful) == 1 and name not in taken and len(name) <= _LONGEST
        names |= {measure: name if is_clear and measure in rightful else _exact(measure) for measure in claimants}
    return names


def _plain(measure: Measure) -> str:
    split, metric = measure
    return metric if split == "test" else f"{split}.{metric}"


def _exact(measure: Measure) -> str:
    """No plain name has a slash. A sign is written as its code point, so that `<50` and `>50` differ."""
    split, metric = (re.sub(r"\W", lambda sign: f"-{ord(sign[0]):X}-", part) or "-" for part in measure)
    if len(split + metric) > _LONGEST:
        split, metric = split[:80], f"{metric[:80]}.{digest(measure)[:16]}"
    return f"{split}/{metric}/value"
