"""Settings of the judges, of a run's listening, and of how long a text should take."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from gepard_train import hub
from gepard_train.audio.judge_files import check_recogniser, is_named_english_only, speaker_model_folder
from gepard_train.corpus.store import CORPUS_FILE
from gepard_train.errors import missing_extra, require
from gepard_train.prompt import primary_language
from gepard_train.settings import Settings, Share
from gepard_train.synthesis.texts import read_prompts
from gepard_train.text.english import spoken_english

RESEMBLYZER = "resemblyzer"
_LETTERS_PER_WORD = 5


def spoken_words(text: str) -> int:
    """Without spaces to count, as in Chinese, a very long "word" stands for several."""
    if any(map(str.isdigit, text)):
        # A phone number is one word to write and ten to say. Other languages take about as many as English.
        text = spoken_english(text)
    return sum(max(len(word.encode()) // (2 * _LETTERS_PER_WORD), 1) for word in text.split())


class Duration(Settings):
    base_seconds: NonNegativeFloat = 0.7
    """A text is expected to take this long, plus its words."""
    seconds_per_word: PositiveFloat = 0.4
    """What each word adds."""

    def expected(self, text: str) -> float:
        return self.base_seconds + self.seconds_per_word * spoken_words(text)


class Judges(Settings):
    recogniser: str = "openai/whisper-large-v3-turbo"
    """A Whisper or CTC model."""
    language: str | None = None
    """The language it listens for. Unset: the checkpoint's tag, or en."""
    speaker: str | None = "microsoft/wavlm-base-plus-sv"
    """An x-vector model, or resemblyzer, to compare speech with its reference. null leaves the voice unjudged."""

    def check_offline(self, prefix: str = "judges.") -> None:
        require(
            primary_language(self.language or "en") == "en" or not is_named_english_only(self.recogniser),
            f"{self.recogniser} knows only English, but the language is '{self.language}'. Use "
            f"{prefix}recogniser=openai/whisper-large-v3-turbo.",
        )
        if self.speaker == RESEMBLYZER and not find_spec(RESEMBLYZER):
            raise missing_extra("eval", "Resemblyzer is not installed")

    def look_up(self, prefix: str = "judges.") -> None:
        check_recogniser(self.recogniser, f"{prefix}recogniser")
        if self.speaker and self.speaker != RESEMBLYZER:
            hub.locate(self.speaker, f"{prefix}speaker", ["config.json"])

    def fetch(self, prefix: str = "judges.") -> None:
        hub.locate(self.recogniser, f"{prefix}recogniser")
        if self.speaker and self.speaker != RESEMBLYZER:
            speaker_model_folder(self.speaker)


def check_prompts(name: str | None, key: str) -> None:
    """A file that is not there yet may be one that an earlier stage of a recipe writes."""
    if name and Path(name).expanduser().exists() and not (Path(name).expanduser() / CORPUS_FILE).is_file():
        read_prompts(name, key)


class Hearing(Settings):
    texts: str | None = None
    """A file with one text on each line. Unset: the English ones that ship, or some of the job's own, held out."""
    limit: PositiveInt = 48
    """At most this many of them."""
    judges: Judges = Judges()
    other_recogniser: str | None = None
    """Takes the place of judges.recogniser where that knows only English, and the speech is in another language."""
    margin: Share | None = None
    """The rise in WER that counts as harm. Unset: any that chance does not explain."""
    device: str = "auto"
    """Where the judges run: cpu, cuda or cuda:N. auto is the model's device."""

    def judges_for(self, language: str | None) -> Judges:
        is_deaf = primary_language(language or "en") != "en" and is_named_english_only(self.judges.recogniser)
        changes = {"recogniser": self.other_recogniser} if is_deaf and self.other_recogniser else {}
        return self.judges.model_copy(update=changes)

    def _sections(self, prefix: str) -> Iterator[tuple[Settings, str]]:
        yield self.judges_for(self.judges.language), f"{prefix}judges."

    def check_offline(self, prefix: str = "") -> None:
        super().check_offline(prefix)
        check_prompts(self.texts, f"{prefix}texts")


class ListenConfig(Hearing):
    enabled: bool = True
    """Hear the starting model and several steps, and make the best of them the result. Also: listen=false."""
    times: PositiveInt = 4
    """How many steps to hear, evenly spaced, unless you set trainer.validate_every. A long run hears every 1,000th."""
