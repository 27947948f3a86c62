import ast
import subprocess
import sys

from helpers import ROOT

LAYERS = [
    "pages", "audio", "model", "corpus", "synthesis", "training", "evaluation", "preference", "export", "serving",
    "demo", "builtin", "commands",
]  # fmt: skip


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def level(name):
    return LAYERS.index(name) if name in LAYERS else -1


def test_imports_point_only_upwards_and_only_commands_know_hydra():
    package = ROOT / "gepard_train"
    assert {path.parent.name for path in package.glob("*/__init__.py")} <= set(LAYERS)
    for path in set(package.rglob("*.py")) - {package / "__init__.py", package / "__main__.py"}:
        own = path.relative_to(package).parts[0]
        for name in imports(path):
            top, _, rest = name.partition(".")
            assert top != "hydra" or own == "commands", path
            assert top != "gepard_train" or level(rest.partition(".")[0]) <= level(own), (path, name)


def test_help_and_early_errors_import_nothing_heavy():
    script = """
import sys
from gepard_train.commands.cli import COMMANDS, dispatch
dispatch(["--help"])
assert not {"hydra", "numpy", "pydantic"} & set(sys.modules)
for command in COMMANDS:
    dispatch([command, "--help"])
assert not {"torch", "transformers", "lightning", "datasets", "matplotlib"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "trainer.learning_rate=0.0009" in done.stdout
