"""Rows of the lake's `fits`: one for each fit, and one for its outputs on each choice of external sets."""

import io
import json
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from slidelake._util import remote
from slidelake.data.store.runs import read_fits
from slidelake.data.store.store import Store
from slidelake.training.fits import Trained

Row = dict[str, Any]


def of_outputs(key: str, outputs: np.ndarray) -> Row:
    np.save(content := io.BytesIO(), outputs)
    return {"fit": key, "outputs": content.getvalue()}


def of_fit(key: str, fit: Trained, cost: dict[str, float]) -> Row:
    record = {"calibration": fit.calibration, "impartial": fit.impartial.tolist(), "curves": fit.curves, "cost": cost}
    return of_outputs(key, fit.outputs) | {
        "record": json.dumps(record),
        "checkpoint": safetensors.torch.save(fit.state),
    }


def store_rows(store: Store, rows: list[Row]) -> None:
    table = store["fits"]
    remote.patiently(lambda: table.append(table.rows(rows)), table.uri)


def outputs_in(row: Row) -> np.ndarray:
    return np.load(io.BytesIO(row["outputs"]))


def read_states(store: Store, keys: list[str]) -> list[dict[str, Tensor]]:
    rows = read_fits(store, keys, ["checkpoint"])
    return [safetensors.torch.load(rows[key]["checkpoint"]) for key in keys]
