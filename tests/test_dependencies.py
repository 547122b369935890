import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["formats"]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    source = "\n".join(file.read_text() for file in (CHECKOUT / "platform").rglob("*.py"))
    imported = set(
        re.findall(r"^ *(?:import (?=[\w.]+( as \w+)?( +#.*)?$)|from (?=[\w.]+ import ))(\w+)", source, re.M)
    )
    libraries = {name for *_, name in imported} - sys.stdlib_module_names - {"slidelake"}
    assert {"torch", "ray", "aiohttp"} <= libraries
    providers = packages_distributions()
    for library in libraries:
        assert declared & {name.lower().replace("_", "-") for name in providers[library]}, library
