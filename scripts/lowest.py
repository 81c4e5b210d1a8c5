"""Prints pip constraints that hold each requirement at the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path


def constraints() -> list[str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [own for name, extra in project["optional-dependencies"].items() if name != "dev" for own in extra]
    found = []
    for requirement in [*project["dependencies"], *extras]:
        if match := re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement):
            found.append(f"{match[1]}=={match[2]}")
        elif not requirement.startswith("structeg["):
            raise SystemExit(f"{requirement} has no lower bound")
    return found


if __name__ == "__main__":
    print("\n".join(constraints()))
