"""The Colab notebook, in a real kernel, on `builtin`."""

from pathlib import Path

import pytest
from helpers import ROOT, kathleen, metrics, need

pytestmark = pytest.mark.full
SHORTENED = """
RECORDINGS, OUT, CHECKPOINT = "recordings/list.txt", "runs/mine", "builtin"
KEYS["finetune"]["trainer"] |= {"steps": 4, "save_every": 2, "validate_every": 1, "previews": 0}
KEYS["finetune"] |= {"listen": {"enabled": False}, "callbacks": ["disconnect.py:once"]}
KEYS["corpus"] = {"workers": 1, "check": {"enabled": False}}
KEYS["eval"] = {"limit": 1, "edges": "none", "short": "none", "players": 0}
KEYS["eval"]["judges"] = {"recogniser": "openai/whisper-tiny", "speaker": None, "quality": False}
KEYS["skip"] = "report,doctor,enrol,samples"
"""
DISCONNECT = """
import os
def once(validation):
    if validation.step == 3 and not os.path.exists("disconnected"):
        open("disconnected", "w").close()
        os._exit(1)
"""


def run_all():
    nbformat = need("nbformat")
    notebook = nbformat.read(ROOT / "notebooks/colab.ipynb", 4)
    (place,) = [place for place, cell in enumerate(notebook.cells) if "parameters" in cell.metadata.get("tags", ())]
    notebook.cells.insert(place + 1, nbformat.v4.new_code_cell(SHORTENED))
    need("nbclient").NotebookClient(notebook, timeout=600).execute()
    return str([cell.get("outputs") for cell in notebook.cells])


def test_it_makes_a_voice_and_resumes_after_its_kernel_has_died(speech):
    kathleen(speech, Path("recordings/list.txt"), minutes=0.4)
    Path("disconnect.py").write_text(DISCONNECT)
    with pytest.raises(need("nbclient.exceptions").DeadKernelError):
        run_all()
    shown = run_all()
    assert "Finished earlier" in shown and "finetune/checkpoint-2" in shown and "<audio" in shown
    assert [record["step"] for record in metrics(Path("runs/mine/finetune"))] == [1, 2, 3, 4]
    assert Path("runs/mine/final/model.safetensors").is_file() and Path("runs/mine/eval/report.html").is_file()
