"""Settings for `eval`. DPO shares the judges and the duration model."""

from importlib.util import find_spec
from pathlib import Path

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from gepard_train import hub
from gepard_train.audio.judge_files import is_named_english_only, speaker_model_folder
from gepard_train.errors import missing_extra, require
from gepard_train.prompt import primary_language
from gepard_train.settings import Seed, Settings
from gepard_train.synthesis.config import Sampling

NONE, RESEMBLYZER = "none", "resemblyzer"
_LETTERS_PER_WORD = 5


def spoken_words(text: str) -> int:
    """Without spaces to count, as in Chinese, a very long "word" stands for several."""
    return sum(max(len(word.encode()) // (2 * _LETTERS_PER_WORD), 1) for word in text.split())


class Duration(Settings):
    base_seconds: NonNegativeFloat = 0.7
    """A text is expected to take this long, plus its words."""
    seconds_per_word: PositiveFloat = 0.4
    """What each word adds."""

    def expected(self, text: str) -> float:
        return self.base_seconds + self.seconds_per_word * spoken_words(text)


class Judges(Settings):
    recogniser: str = "distil-whisper/distil-large-v3"
    """A Whisper or CTC model. The default knows only English."""
    language: str | None = None
    """The language it listens for. Unset: the checkpoint's tag, or en."""
    speaker: str | None = "microsoft/wavlm-base-plus-sv"
    """An x-vector model, or resemblyzer, to compare speech with its reference. null leaves the voice unjudged."""

    def fetch(self) -> None:
        """So that a recipe learns of a missing judge before it trains."""
        require(
            primary_language(self.language or "en") == "en" or not is_named_english_only(self.recogniser),
            f"{self.recogniser} knows only English, but the language is '{self.language}'. Use "
            "judges.recogniser=openai/whisper-large-v3-turbo.",
        )
        hub.locate(self.recogniser, "judges.recogniser")
        if self.speaker == RESEMBLYZER and not find_spec(RESEMBLYZER):
            raise missing_extra("eval", "Resemblyzer is not installed")
        if self.speaker not in (None, RESEMBLYZER):
            speaker_model_folder(str(self.speaker))


class EvalJudges(Judges):
    # Not DPO's default, whose mistakes a model may have learnt to please.
    recogniser: str = "openai/whisper-large-v3-turbo"
    """A Whisper or CTC model. After DPO, use another one than gave the rewards."""
    quality: bool = True
    """Rate the sound with DNSMOS."""


class EvalConfig(Settings):
    checkpoint: str
    """The candidate: a folder, a run, an adapter or a Hub name."""
    baseline: str | None = None
    """What to compare it with, or none. Unset: the model that it was trained from, if that can be found."""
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
    general: str | None = None
    """A file of ordinary sentences, to show what broke, or none. Unset: the English ones that ship."""
    edges: str | None = None
    """A file of odd texts, or none. Unset: the English ones that ship."""
    short: str | None = None
    """A file of one- and two-word phrases, or none. Unset: those that ship or, in other languages, held-out words."""
    terms: str | None = None
    """A file of names or jargon, one on each line, to score on their own."""
    repeats: PositiveInt = 8
    """How often each short phrase is spoken, with other seeds and voices."""
    sampling: Sampling = Sampling()
    baseline_cfg_scale: NonNegativeFloat | None = None
    """Guidance for the baseline alone, to compare a single pass with two."""
    duration: Duration = Duration()
    judges: EvalJudges = EvalJudges()
    players: NonNegativeInt = 8
    """The worst texts of each check that get players on the page."""
    fail_on_regression: bool = False
    """Exit with a non-zero status if the verdict is worse."""
    seed: Seed = 0
    """Decides the texts drawn and every clip."""
    device: str = "auto"
    """cpu, cuda or cuda:N."""
    batch_size: PositiveInt = 64
    """Clips generated together."""
    overwrite: bool = False
    """Replace another evaluation that is at out."""
