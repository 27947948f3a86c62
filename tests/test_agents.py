"""The real Pipecat and LiveKit, set up by the lines in the manual."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, missing
from servers import serving

pytestmark = pytest.mark.full
LONG = "Thank you for waiting while I look that up for you. " * 40
SHORT = "Your total is $25 today."
SNIPPETS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(scope="module")
def server():
    with serving("builtin", api_key="my-key", normalise=True, temperature=0) as server:
        yield server


def converse(server, framework, protocol, voice=None):
    python = Path(os.environ.get("GEPARD_AGENTS_PYTHON") or ROOT / ".venv-agents/bin/python")
    if not python.exists():
        missing("the environment of Pipecat and LiveKit")
    (snippet,) = [one for one in SNIPPETS if re.match(rf"from {framework}.*{protocol}", one)]
    snippet = snippet.replace("127.0.0.1:8000", server.url.removeprefix("http://"))
    assert server.url.removeprefix("http://") in snippet  # Without it, the client would call its own maker.
    done = subprocess.run(
        [python, ROOT / f"tests/agents/with_{framework}.py", LONG, SHORT],
        input=snippet.replace('"default"', f'"{voice}"') if voice else snippet,
        env=os.environ | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("protocol", ["cartesia", "openai"])
@pytest.mark.parametrize("framework", ["pipecat", "livekit"])
def test_an_agent_speaks_and_survives_an_interruption(server, framework, protocol):
    found = converse(server, framework, protocol)
    assert not found["errors"]
    first, second = found["turns"]
    whole = server.http.post(
        "/v1/audio/speech",
        json={"input": SHORT, "voice": "default", "response_format": "pcm"},
        headers={"X-API-Key": "my-key"},
    )
    # The second turn is whole, and holds nothing of the first. MP3 and an open context add a little silence.
    assert first["bytes"] > 0 and second["bytes"] == pytest.approx(len(whole.content), abs=0.15 * 48_000)
    assert " ".join(second["words"]).split() == SHORT.split()
    assert protocol == "openai" or len(second["words"]) >= len(SHORT.split())
    server.http.headers["X-API-Key"] = "my-key"
    assert server.becomes_idle()


def test_livekit_shows_a_refusal(server):
    (error,) = converse(server, "livekit", "cartesia", voice="nobody")["errors"]
    assert "There is no voice 'nobody'" in error
