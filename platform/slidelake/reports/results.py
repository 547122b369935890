"""A stored run's numbers, for the report, the console and MLflow."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from slidelake.data.store.runs import Run
from slidelake.data.store.store import Store
from slidelake.reports.html import number
from slidelake.training.configuration import BASELINE

_NUMBER_COLUMNS = ("value", "low", "high", "over_linear", "over_linear_low", "over_linear_high")


class Setting(NamedTuple):
    """Where a configuration is scored."""

    population: str
    split: str

    def __str__(self) -> str:
        return self.population if self.split == "test" else f"{self.population} → {self.split}"


class Results:
    def __init__(self, store: Store, run: Run) -> None:
        self.run, self._store = run, store
        self.populations = run.record["populations"]
        self.main = run.record["main_metric"]
        self.rows: list[dict[str, Any]] = self.table("metrics").to_pylist()
        self._index: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
        for row in self.rows:
            key = row["population"], row["split"], row["configuration"], row["metric"], row["scope"]
            self._index.setdefault(key, []).append(row)
        pooled = [row for row in self.rows if row["scope"] == "pooled"]
        self.settings = list(dict.fromkeys(Setting(row["population"], row["split"]) for row in pooled))
        self.names = list(dict.fromkeys(row["configuration"] for row in pooled))
        self.metrics = list(dict.fromkeys(row["metric"] for row in pooled))
        self.configurations: dict[str, dict[str, Any]] = {
            name: it["settings"] for name, it in next(iter(self.populations.values()))["configurations"].items()
        }

    def table(self, name: str) -> pa.Table:
        return self._store[name].read(where=pc.field("run") == self.run.id)

    @functools.cached_property
    def _predictions(self) -> pa.Table:
        return self.table("predictions")

    def predictions(self, setting: Setting, configuration: str) -> pa.Table:
        """Of every seed."""
        here = (pc.field("population") == setting.population) & (pc.field("split") == setting.split)
        return self._predictions.filter(here & (pc.field("configuration") == configuration))

    def find(self, setting: Setting, configuration: str, metric: str, scope: str = "pooled") -> list[dict[str, Any]]:
        return self._index.get((*setting, configuration, metric, scope), [])

    def value(self, setting: Setting, configuration: str, metric: str, scope: str = "pooled") -> float:
        rows = self.find(setting, configuration, metric, scope)
        return rows[0]["value"] if rows and rows[0]["value"] is not None else float("nan")

    def over_linear(self, setting: Setting, configuration: str) -> dict[str, Any] | None:
        rows = self.find(setting, configuration, self.main, "difference")
        baselines = {name for name, settings in self.configurations.items() if settings["model"] == BASELINE}
        return None if configuration in baselines else next((row for row in rows if row["versus"] in baselines), None)

    def varied(self, key: str) -> list[Any]:
        """The values that the study's MIL configurations take, if there are several."""
        values = list(dict.fromkeys(it[key] for _, it in self.matching() if key in it))
        return values if len(values) > 1 else []

    def matching(self, **wanted: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        """MIL configurations, unless `model` asks for the linear ones or there are no others."""
        only_linear = all(it["model"] == BASELINE for it in self.configurations.values())
        for name, it in self.configurations.items():
            shown = it["model"] != BASELINE or only_linear or wanted.get("model") == BASELINE
            if shown and all(it.get(key) == value for key, value in wanted.items()):
                yield name, it

    def ranked(self, setting: Setting) -> list[str]:
        values = {name: self.value(setting, name, self.main) for name in self.names}
        return sorted(self.names, key=lambda name: -values[name] if values[name] == values[name] else float("inf"))

    def leaderboard(self) -> pa.Table:
        """Rank the configurations by the main metric. The console's text comes first, and then the same as numbers."""
        text_columns = ["patients", "configuration", f"{self.main} (95% interval)", "over linear", "metric"]
        schema = pa.schema(dict.fromkeys(text_columns, pa.string()) | dict.fromkeys(_NUMBER_COLUMNS, pa.float64()))
        rows = []
        for setting in self.settings:
            for name in self.ranked(setting):
                score = self.find(setting, name, self.main)[0]
                difference = self.over_linear(setting, name)
                texts = [" ".join(estimate(score)), " ".join(estimate(difference, signed=True))]
                numbers = [row and row[key] for row in (score, difference) for key in ("value", "low", "high")]
                rows.append(dict(zip(schema.names, [str(setting), name, *texts, self.main, *numbers], strict=True)))
        return pa.Table.from_pylist(rows, schema)


def estimate(row: dict[str, Any] | None, *, signed: bool = False) -> tuple[str, str]:
    if row is None:
        return "", ""
    sign = "+" if signed and (row["value"] or 0) > 0 else ""
    return sign + number(row["value"]), "" if row["low"] is None else f"({number(row['low'])} to {number(row['high'])})"
