import os
from pathlib import Path

import pytest
from helpers import COMMAND, peak_memory


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The whole demo, run once: its folder, its output and its peak memory. GEPARD_DEMO_RUN names one to resume."""
    out = Path(os.environ.get("GEPARD_DEMO_RUN") or tmp_path_factory.mktemp("demo") / "demo").resolve()
    return out, *peak_memory([*COMMAND, "run", "recipe=demo", f"out={out}"])


@pytest.fixture(scope="session")
def demo_run(request):
    named = os.environ.get("GEPARD_DEMO_RUN")
    return Path(named).resolve() if named else request.getfixturevalue("demo")[0]


@pytest.fixture
def out():
    """GEPARD_VOICE_RUN names a folder in which the runs on `builtin` are kept, and resume."""
    folder = Path(os.environ.get("GEPARD_VOICE_RUN", ".")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
