"""The lock, the bounds and the filters of warnings agree."""

import re
import tomllib
import warnings
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.quick
ROOT = Path(__file__).parents[1]
TEXT = (ROOT / "pyproject.toml").read_text()
SETTINGS = tomllib.loads(TEXT)
PROJECT = SETTINGS["project"]
LISTS = PROJECT["dependencies"], SETTINGS["build-system"]["requires"], *PROJECT["optional-dependencies"].values()
REQUIRED = {canonicalize_name(own.name): own for names in LISTS for own in map(Requirement, names)}
del REQUIRED["structeg"]


def test_the_lock_pins_every_requirement_within_its_bounds():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    assert {pin.name for pin in pins} >= REQUIRED.keys(), "run scripts/lock"
    for pin in pins:
        (exact,) = pin.specifier
        assert exact.operator == "=="
        assert pin.name not in REQUIRED or exact.version in REQUIRED[pin.name].specifier, "run scripts/lock"


def test_each_ignored_warning_names_a_bound_that_stands():
    filters = TEXT.partition("filterwarnings = [")[2].partition("\n]")[0]
    bound = None
    ignored = 0
    for line in map(str.strip, filters.splitlines()):
        if line.startswith("#"):
            bound = re.match(r"# ([\w-]+)(<[\d.]+): ", line)
        elif line.startswith('"ignore'):
            assert bound, line
            assert bound[2] in map(str, REQUIRED[bound[1]].specifier), line
            ignored += 1
    assert ignored == sum(
        own.startswith("ignore") for own in SETTINGS["tool"]["pytest"]["ini_options"]["filterwarnings"]
    )


@pytest.mark.parametrize("category", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
def test_any_other_deprecation_fails_a_test(category):
    with pytest.raises(category):
        warnings.warn("this goes in the next version", category, stacklevel=1)
