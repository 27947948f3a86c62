"""Settings for `eval`, and the files of its folder."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from gepard_train.scoring.config import Duration, Judges
from gepard_train.settings import Seed, Settings, Share
from gepard_train.synthesis.config import Sampling
from gepard_train.user_functions import Functions

FORMAT_VERSION = 1
RESULTS_FILE = "results.json"
TABLE_FILE = "samples.parquet"
PAGE_FILE = "report.html"
AUDIO_FOLDER = "audio"


NONE = "none"
STEPS = "steps"


class EvalJudges(Judges):
    quality: bool = True
    """Rate the sound with DNSMOS."""


class EvalConfig(Settings):
    checkpoint: str
    """The candidate: a folder, a run, an adapter or a Hub name."""
    baseline: str | None = None
    """What to compare it with, or none. Unset: the model that it was trained from, if that can be found."""
    compare: list[str] = Field(default_factory=list)
    """More checkpoints to put in one table with it, or steps for every saved step of its run. Repeat the key."""
    base: str | None = None
    """The model whose zero-shot cloning a fine-tune has to beat. Unset: the baseline."""
    texts: str | None = None
    """Held-out text: one on each line, CSV, JSON Lines or a Seed-TTS-eval list. Unset: the corpus's held-out rows."""
    corpus: str | None = None
    """The corpus that it was trained on, for held-out rows, voices, and finding texts that were in training."""
    voices: list[str] = Field(default_factory=list)
    """References: files, a folder of them, or a corpus. Unset: those of the held-out text, or the default voice."""
    out: Path | None = None
    """The folder for results.json and report.html. Unset: the first free name like runs/eval."""
    limit: PositiveInt = 200
    """At most this many texts of each set, drawn by the seed."""
    general_limit: PositiveInt = 400
    """The same for the general set, which gives the verdict on words. It follows limit, if that is given."""
    general: str | None = None
    """A file of ordinary sentences, to show what broke, or none. Unset: the English ones that ship."""
    edges: str | None = None
    """A file of odd texts, or none. Unset: the English ones that ship."""
    short: str | None = None
    """A file of one- and two-word phrases, or none. Unset: those that ship or, in other languages, held-out words."""
    terms: str | None = None
    """A file of names or jargon, one on each line, to score by their sound. A respelling may follow each."""
    goal: Literal["short-phrases", "terms", "language"] | None = None
    """What the candidate was trained for. That leads the verdict, and if it is better, only the guard can veto it."""
    guard: Share = 0.03
    """With a goal: the rise in WER on ordinary text that its gain is worth."""
    repeats: PositiveInt = 8
    """How often each short phrase is spoken, with other seeds and voices."""
    sampling: Sampling = Sampling()
    baseline_cfg_scale: NonNegativeFloat | None = None
    """Guidance for the baseline alone, to compare a single pass with two."""
    duration: Duration = Duration()
    judges: EvalJudges = EvalJudges()
    measures: Functions = Field(default_factory=list)
    """Your own judges, each as FILE.py:NAME: a function from a clip to a number, where higher is better."""
    players: NonNegativeInt = 8
    """The worst texts of each check that get players on the page."""
    audio: bool = False
    """Also write each model's held-out texts as WAV files, under the names that texts= gives them."""
    fail_on_regression: bool = False
    """Exit with a non-zero status if the verdict is worse."""
    decides: bool = False
    """For recipes: the report says that a candidate which is worse is not handed over."""
    seed: Seed = 0
    """Decides the texts drawn and every clip."""
    device: str = "auto"
    """cpu, cuda or cuda:N."""
    batch_size: PositiveInt = 64
    """Clips generated together."""
    overwrite: bool = False
    """Replace another evaluation that is at out."""

    @model_validator(mode="before")
    @classmethod
    def _limit_covers_the_general_set(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {"general_limit": keys["limit"]} | keys if "limit" in keys else keys
