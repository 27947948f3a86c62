"""Prints the oldest version that pyproject.toml allows of each dependency, with the eval and serve extras."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = project["optional-dependencies"]
for requirement in (*project["dependencies"], *extras["eval"], *extras["serve"]):
    print(re.sub(r">=([^,]+).*", r"==\1", requirement))
