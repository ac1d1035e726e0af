"""The lowest versions that the engine allows. As a program, it prints the requirements of `make test-lowest`."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

_ROOT = Path(__file__).parents[2]
#: What an app brings itself, in releases as old as the engine's floors.
OF_AN_APP = {"aiosqlite": "0.19.0", "asyncpg": "0.29.0", "flask-sqlalchemy": "3.1.1", "psycopg2-binary": "2.9.9"}


def project(part=""):
    return tomllib.loads((_ROOT / part / "pyproject.toml").read_text())


def floors(requirements):
    """Each library's name, with the version that follows its `>=`."""
    parsed = map(Requirement, requirements)
    return {each.name: limit.version for each in parsed for limit in each.specifier if limit.operator == ">="}


def engines_requirements():
    engine = project("engine")["project"]
    return engine["dependencies"] + [each for extra in engine["optional-dependencies"].values() for each in extra]


def pins():
    return [f"{name}=={version}" for name, version in (floors(engines_requirements()) | OF_AN_APP).items()]


def for_the_tests():
    """The service is the tests' usual host, so here it must do without its own floors for the engine's libraries."""
    whole, ours = project(), floors(engines_requirements())
    of_the_service = [each for each in whole["project"]["dependencies"] if Requirement(each).name not in ours]
    return [*pins(), *engines_requirements(), *of_the_service, *whole["dependency-groups"]["test"]]


if __name__ == "__main__":
    print(*for_the_tests(), sep="\n")
