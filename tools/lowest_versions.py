"""Print pip's constraints for the lowest version of each dependency that pyproject.toml declares, torch aside."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, lowest = requirement.split(">=")
    if name != "torch":
        print(f"{name}=={lowest}")
