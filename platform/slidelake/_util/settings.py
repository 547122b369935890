"""The base of everything that users configure: immutable, and strict about unknown keys."""

import hashlib
import json
from pathlib import Path
from typing import Any, Self

import pydantic
import yaml

from slidelake.errors import InputError

_NULL = "tag:yaml.org,2002:null"


class Settings(pydantic.BaseModel):
    """A model that cannot be changed, and that refuses unknown keys, NaN and infinity."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Any, *, source: object) -> Self:
        """Validate `values`; an error names `source` and each wrong key."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problems = dict.fromkeys(_describe(problem) for problem in error.errors())
            raise InputError(f"{source}: {'; '.join(problems)}.") from None


def _describe(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return f"{key} is not a setting (check its spelling and indentation)"
    if problem["type"] == "missing":
        return f"{key} is required"
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{key}: {message}" if key else message


class _Loader(yaml.SafeLoader):
    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        start = self.get_mark()
        try:
            token = super().scan_flow_scalar(style)
            token.value.encode()
        except (ValueError, OverflowError):
            problem = "a backslash here gives no character. Use single quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=start) from None
        return token

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:  # PyYAML would silently keep the last
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
            if key.value == "name" and isinstance(value, yaml.ScalarNode) and value.tag != _NULL:
                value.tag = self.DEFAULT_SCALAR_TAG  # as it is written: 1.10 is not the study 1.1, nor 010 the study 8
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep=True)  # which refuses a value that contains itself
        except (ValueError, LookupError):  # PyYAML passes on what int() and the like raise
            problem = f"this is not a valid {node.tag.rpartition(':')[2]}. If it is text, put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # no setting is a date


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a file of settings. Any fault in it is an `InputError` that names the file."""
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _Loader)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML; correct it: {error}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to hold settings. Check its brackets.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no settings. Write them as lines of `key: value`.")
    return values


def digest(*parts: Any) -> str:
    """Return a SHA-256 of JSON-like values that is the same in every process and release."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
