"""Settings of the judges, and of how long a text should take. Listening, DPO and `eval` share them."""

from importlib.util import find_spec

from pydantic import NonNegativeFloat, PositiveFloat

from gepard_train import hub
from gepard_train.audio.judge_files import check_recogniser, is_named_english_only, speaker_model_folder
from gepard_train.errors import missing_extra, require
from gepard_train.prompt import primary_language
from gepard_train.settings import Settings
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
    recogniser: str = "distil-whisper/distil-large-v3"
    """A Whisper or CTC model. The default knows only English. With checkpoint=builtin the default is a small one."""
    language: str | None = None
    """The language it listens for. Unset: the checkpoint's tag, or en."""
    speaker: str | None = "microsoft/wavlm-base-plus-sv"
    """An x-vector model, or resemblyzer, to compare speech with its reference. null leaves the voice unjudged."""

    def check(self, key: str = "judges") -> None:
        """What can be found wrong without the network."""
        require(
            primary_language(self.language or "en") == "en" or not is_named_english_only(self.recogniser),
            f"{self.recogniser} knows only English, but the language is '{self.language}'. Use "
            f"{key}.recogniser=openai/whisper-large-v3-turbo.",
        )
        if self.speaker == RESEMBLYZER and not find_spec(RESEMBLYZER):
            raise missing_extra("eval", "Resemblyzer is not installed")

    def look_up(self, key: str = "judges") -> None:
        """Finds a wrong name. It downloads nothing but each model's config.json."""
        check_recogniser(self.recogniser, f"{key}.recogniser")
        if self.speaker and self.speaker != RESEMBLYZER:
            hub.locate(self.speaker, f"{key}.speaker", ["config.json"])

    def fetch(self) -> None:
        """So that a recipe learns of a failing download before it trains."""
        hub.locate(self.recogniser, "judges.recogniser")
        if self.speaker and self.speaker != RESEMBLYZER:
            speaker_model_folder(self.speaker)
