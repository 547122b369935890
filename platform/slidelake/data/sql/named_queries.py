"""The named queries. A file's leading comment describes it, and declares `$name = default: meaning`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from slidelake.data.sql.syntax import mentions
from slidelake.errors import InputError, unknown

_PARAMETER = re.compile(r"^-- \$(?P<name>\w+)(?: = (?P<default>.*?))?: (?P<meaning>.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Query:
    """A named query, or a user's own `.sql` file."""

    name: str
    sql: str

    @property
    def summary(self) -> str:
        """The first line of its leading comment."""
        return self.sql.partition("\n")[0].removeprefix("-- ")

    @property
    def parameters(self) -> dict[str, str | None]:
        """The declared parameters, each with its default or None."""
        return {found["name"]: found["default"] for found in _PARAMETER.finditer(self.sql)}

    def bind(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Check the arguments, and return them with the defaults filled in."""
        named = set(re.findall(r"\$(\w+)", self.sql))  # a user's file need not declare them
        if mentions(self.sql, "embeddings") or mentions(self.sql, "means"):
            named.add("extractor")
        if mentions(self.sql, "usable_patients") and not {"patients", "slides"} <= self.parameters.keys():
            raise InputError(
                f"{self.name} reads usable_patients. Declare $patients and $slides, as class_balance does."
            )
        for name in arguments.keys() - named:
            raise unknown(f"{self.name} parameter", name, self.parameters)
        for found in _PARAMETER.finditer(self.sql):
            if found["default"] is None and found["name"] not in arguments:
                raise InputError(f"{self.name} needs {found['name']}=VALUE: {found['meaning']}")
        return {name: None if value == "NULL" else value for name, value in self.parameters.items()} | dict(arguments)


def queries() -> dict[str, Query]:
    """Return the queries that ship with slidelake, by name."""
    files = sorted(resources.files("slidelake.data.sql").joinpath("queries").iterdir(), key=lambda file: file.name)
    found = (Query(file.name.removesuffix(".sql"), file.read_text("utf-8")) for file in files)
    return {query.name: query for query in found}


def find_query(name: str) -> Query:
    """Return a named query, or read the user's own `.sql` file."""
    if name.endswith(".sql") and Path(name).is_file():
        try:
            return Query(name, Path(name).read_text("utf-8-sig"))
        except UnicodeDecodeError:  # a letter that is read wrongly would match nothing, silently
            raise InputError(f"{name} is not UTF-8. Save it as UTF-8.") from None
    if (key := name.removesuffix(".sql").replace("-", "_")) not in (known := queries()):
        if name.endswith(".sql"):
            raise InputError(f"There is no file {name}. Check the path.")
        raise InputError(f"{unknown('query', name, known)} To read a relation, write SQL such as `FROM slides`.")
    return known[key]
