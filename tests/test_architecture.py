import ast
import re
import subprocess
import sys

from helpers import ROOT

LAYERS = [
    "text", "pages", "audio", "model", "corpus", "synthesis", "scoring", "training", "methods", "evaluation",
    "export", "serving", "stages", "demo", "pipeline", "commands", "studio",
]  # fmt: skip


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def level(name):
    return LAYERS.index(name) if name in LAYERS else -1


def test_imports_point_only_upwards_and_only_one_module_knows_hydra():
    package = ROOT / "gepard_train"
    assert {path.parent.name for path in package.glob("*/__init__.py")} <= set(LAYERS)
    # The studio runs the other stages, and is started as one of them.
    entrances = {package / "__init__.py", package / "__main__.py", package / "stages/studio.py"}
    for path in set(package.rglob("*.py")) - entrances:
        own = path.relative_to(package).parts[0]
        for name in imports(path):
            top, _, rest = name.partition(".")
            assert top != "hydra" or path.name == "composing.py", path
            assert top != "gepard_train" or level(rest.partition(".")[0]) <= level(own), (path, name)


def test_only_the_presets_ask_which_model_it_is():
    package = ROOT / "gepard_train"
    # These turn the name into a folder and back, or offer it as a choice.
    finding = {"model/sources.py", "stages/fingerprints.py", "evaluation/models.py", "export/verify.py"}
    finding |= {"export/contents.py", "pipeline/run.py", "pipeline/records.py", "studio/recipe_call.py"}
    for path in package.rglob("*.py"):
        name, source = path.relative_to(package).as_posix(), path.read_text("utf-8")
        if name in ("pipeline/presets.py", "migrations.py"):
            continue
        assert name in finding or name.startswith("studio/") or not re.search(r"\bBUILTIN\b|\.is_builtin", source), name
        assert not re.search(r"config\.width\s*[<>]|from_builtin", source), name


def test_commands_only_parse_and_print_and_no_one_else_prints():
    package = ROOT / "gepard_train"
    for path in (package / "commands").glob("*.py"):
        used = {name.split(".")[1] for name in imports(path) if name.startswith("gepard_train.")}
        assert used <= {"commands", "console", "errors", "pipeline", "settings", "stages"}, path
    for path in set(package.rglob("*.py")) - {*(package / "commands").glob("*.py"), package / "console.py"}:
        calls = [node.func for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Call)]
        assert not any(getattr(call, "id", None) == "print" for call in calls), path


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
