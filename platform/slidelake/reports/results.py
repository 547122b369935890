"""A stored run's numbers, for the report, the console and MLflow."""

import functools
import math
import operator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from slidelake._util.iteration import grouped
from slidelake.data.store.runs import Run
from slidelake.data.store.store import Store
from slidelake.reports.html import number
from slidelake.training.configuration import BASELINE

_NUMBER_COLUMNS = ("value", "low", "high", "over_linear", "over_linear_low", "over_linear_high")


class TestSet(NamedTuple):
    """The patients on whom configurations are scored: a population's test folds, or one of its external sets."""

    population: str
    split: str

    def __str__(self) -> str:
        return self.population if self.split == "test" else f"{self.population} → {self.split}"


class Results:
    """A run's rows of `metrics` and `predictions`. `names` lists its configurations, and `main` is its main metric."""

    def __init__(self, store: Store, run: Run) -> None:
        self.run = run
        self._store = store
        self.populations = run.record["populations"]
        self.main = run.record["main_metric"]
        self.rows: list[dict[str, Any]] = self.table("metrics").to_pylist()
        key = operator.itemgetter("population", "split", "configuration", "metric", "scope")
        self._index = grouped((key(row), row) for row in self.rows)
        pooled = [row for row in self.rows if row["scope"] == "pooled"]
        self.test_sets = list(dict.fromkeys(TestSet(row["population"], row["split"]) for row in pooled))
        self.names = list(dict.fromkeys(row["configuration"] for row in pooled))
        self.metrics = list(dict.fromkeys(row["metric"] for row in pooled))
        first = next(iter(self.populations.values()))
        self.configurations = {name: record["settings"] for name, record in first["configurations"].items()}

    def table(self, name: str) -> pa.Table:
        """Read this run's rows of `metrics` or `predictions`."""
        return self._store[name].read(where=pc.field("run") == self.run.id)

    @functools.cached_property
    def _predictions(self) -> pa.Table:
        return self.table("predictions")

    def predictions(self, test_set: TestSet, configuration: str) -> pa.Table:
        """Return a configuration's predictions for a test set, of every seed."""
        here = (pc.field("population") == test_set.population) & (pc.field("split") == test_set.split)
        return self._predictions.filter(here & (pc.field("configuration") == configuration))

    def find(self, test_set: TestSet, configuration: str, metric: str, scope: str = "pooled") -> list[dict[str, Any]]:
        """Return the matching rows of `metrics`. The scopes `fit` and `difference` have several."""
        return self._index.get((*test_set, configuration, metric, scope), [])

    def value(self, test_set: TestSet, configuration: str, metric: str, scope: str = "pooled") -> float:
        """Return a metric's value, or NaN if it is undefined."""
        rows = self.find(test_set, configuration, metric, scope)
        return rows[0]["value"] if rows and rows[0]["value"] is not None else math.nan

    def estimate(self, test_set: TestSet, configuration: str, metric: str) -> tuple[str, str]:
        """Return a pooled metric and its interval as text, which is empty if it was not measured."""
        return as_text(next(iter(self.find(test_set, configuration, metric)), None))

    def over_linear(self, test_set: TestSet, configuration: str) -> dict[str, Any] | None:
        """Return the row for the main metric's difference from the baseline, which a baseline itself lacks."""
        rows = self.find(test_set, configuration, self.main, "difference")
        baselines = {name for name, settings in self.configurations.items() if settings["model"] == BASELINE}
        return None if configuration in baselines else next((row for row in rows if row["versus"] in baselines), None)

    def varied(self, key: str) -> list[Any]:
        """Return the values that the MIL configurations take for a setting, or none unless there are several."""
        values = self.distinct(key)
        return values if len(values) > 1 else []

    def matching(self, **wanted: Any) -> dict[str, dict[str, Any]]:
        """Return the MIL configurations with these settings. Baselines count if asked for, or if they are alone."""
        mil = {name: settings for name, settings in self.configurations.items() if settings["model"] != BASELINE}
        candidates = mil if mil and wanted.get("model") != BASELINE else self.configurations
        return {name: settings for name, settings in candidates.items() if wanted.items() <= settings.items()}

    def distinct(self, key: str) -> list[Any]:
        """Return the values that the MIL configurations take for a setting, each once."""
        return list(dict.fromkeys(settings[key] for settings in self.matching().values() if key in settings))

    def ranked(self, test_set: TestSet) -> list[str]:
        """Return the configurations' names, best first by the main metric."""
        values = {name: self.value(test_set, name, self.main) for name in self.names}
        return sorted(self.names, key=lambda name: -values[name] if not math.isnan(values[name]) else math.inf)

    def leaderboard(self) -> pa.Table:
        """Rank the configurations by the main metric. The console's text comes first, and then the same as numbers."""
        text_columns = ["patients", "configuration", f"{self.main} (95% interval)", "over linear", "metric"]
        schema = pa.schema(dict.fromkeys(text_columns, pa.string()) | dict.fromkeys(_NUMBER_COLUMNS, pa.float64()))
        rows = []
        for test_set in self.test_sets:
            for name in self.ranked(test_set):
                score = self.find(test_set, name, self.main)[0]
                difference = self.over_linear(test_set, name)
                texts = [" ".join(as_text(score)), " ".join(as_text(difference, signed=True))]
                numbers = [row and row[key] for row in (score, difference) for key in ("value", "low", "high")]
                rows.append(dict(zip(schema.names, [str(test_set), name, *texts, self.main, *numbers], strict=True)))
        return pa.Table.from_pylist(rows, schema)


def as_text(row: dict[str, Any] | None, *, signed: bool = False) -> tuple[str, str]:
    """Format the value and the interval of a row of `metrics`."""
    if row is None:
        return "", ""
    value, low, high = row["value"], row["low"], row["high"]
    if low is not None and high - low > 0.01:  # beside such an interval, 7.12e-05 would be false precision
        value, low, high = (figure if abs(figure) >= 0.001 else round(figure, 3) + 0.0 for figure in (value, low, high))
    sign = "+" if signed and (value or 0) > 0 else ""
    return sign + number(value), "" if low is None else f"({number(low)} to {number(high)})"
