"""Settings for making a corpus and for drawing examples from one."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from gepard_train.errors import missing_extra
from gepard_train.settings import LANGUAGE_TAG, Normalise, Settings, Share
from gepard_train.user_functions import Function

LOCAL = "local"
Layout = Literal["auto", "manifest", "sidecar", "librispeech", "vctk", "kaldi", "an4", "huggingface", "untranscribed"]


class ReaderConfig(Settings):
    layout: Layout = "auto"
    """How the source is arranged."""
    columns: list[Literal["audio", "text", "speaker", "skip"]] | None = None
    """What each column of a file without a header holds, such as audio,speaker,text."""
    audio_column: str | None = None
    """The column that names or holds the audio, if its name is unusual."""
    text_column: str | None = None
    """Likewise for the transcript."""
    speaker_column: str | None = None
    """Likewise for the speaker."""
    encoding: str | None = None
    """The text files' encoding, such as cp1250. Unset: it is detected, and printed if it is not Unicode."""
    pattern: str | None = Field(default=None, max_length=200)
    """Labels in the recordings' names, such as {speaker}_{text}. {} stands for a part to skip, and / for a folder."""
    split: str | None = None
    """Which split of a Hugging Face dataset to read. Unset: train."""
    subset: str | None = None
    """Which configuration of a Hub dataset to read."""
    limit: PositiveInt | None = None
    """Read only the first rows."""
    speaker: str | None = None
    """Give every clip this speaker."""
    language: str | None = Field(default=None, pattern=LANGUAGE_TAG)
    """A tag such as ar, put before each text in training and at synthesis."""
    normalise: Normalise = True
    """Train on numbers and the like in words: true, false, or a language such as es. The checkpoint remembers."""

    @field_validator("columns")
    @classmethod
    def _complete(cls, columns: list[str] | None) -> list[str] | None:
        if columns and (columns.count("audio"), columns.count("text")) != (1, 1):
            raise ValueError("columns must name audio and text once each")
        return columns

    @field_validator("pattern")
    @classmethod
    def _labels_something(cls, pattern: str | None) -> str | None:
        fields = re.findall(r"\{(\w*)\}", pattern or "")
        counts = (fields.count("text"), fields.count("speaker"))
        if pattern is not None and (
            max(counts) != 1 or sum(counts) + fields.count("") != len(fields) or len(fields) > 6
        ):
            raise ValueError("it must hold {text}, {speaker} or both, once each, and up to four {}")
        return pattern

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("it is not an encoding; try cp1251, gbk or shift_jis") from None
        return encoding


class SourceConfig(ReaderConfig):
    path: str
    """A folder, a manifest, a recording, or a Hub dataset's name."""
    share: float | None = Field(default=None, gt=0, lt=1)
    """This source's share of an epoch's clips. Unset: each of its clips once."""


class AudioConfig(Settings):
    min_seconds: NonNegativeFloat = 0.15
    """Shorter clips are rejected."""
    max_seconds: float = Field(default=40.0, gt=0, le=180)
    """Longer clips are rejected."""
    max_clipped_share: Share = 0.01
    """A clip with more of its samples at full scale is rejected."""
    trim_silence: bool = False
    """Cut all the silence before and after the speech, but for 0.12 s."""
    max_silence: NonNegativeFloat | None = 0.6
    """Longer silence before or after the speech is cut to 0.25 s, since the model would learn it. null keeps it."""
    loudness: float | None = Field(default=None, ge=-50, le=-5)
    """Bring each clip's speech to this level in dBFS, such as -23."""


class TranscriptCheck(Settings):
    enabled: bool = False
    """Have a recogniser hear every clip, and set aside those whose transcript is clearly wrong. Also: check=true."""
    recogniser: str = "openai/whisper-large-v3-turbo"
    """The Whisper or CTC model for that."""
    other_recogniser: str = "openai/whisper-large-v3-turbo"
    """Checks other languages, if that one knows only English."""
    language: str | None = None
    """The language that it and the transcriber listen for. Unset: the source's tag, or what Whisper detects."""
    terms: Path | None = None
    """A file of names or jargon, one on each line. How the recogniser spells them counts against no clip."""
    max_disagreement: Share = 0.5
    """A clip is set aside if more than this share of its characters differ. Another sentence gives about 0.7."""

    def check_offline(self, prefix: str = "") -> None:
        if self.terms:
            from gepard_train.text.terms import read_terms

            read_terms(self.terms, f"{prefix}terms")


class CorpusConfig(ReaderConfig):
    source: list[str] = Field(default_factory=list)
    """A folder, a manifest, a recording, a Hub dataset's name, or a URL such as s3://. Repeat the key for several."""
    sources: dict[str, SourceConfig] = Field(default_factory=dict)
    """Named sources with keys of their own: sources.NAME.path=, sources.NAME.share=, sources.NAME.language=."""
    same_speakers: bool = False
    """With several sources, a speaker's name means the same person in all of them."""
    edits: Path | None = None
    """A file of corrections to lay over the sources, as the studio writes. Unset: OUT-edits.jsonl, if it exists."""
    codec: str | None = None
    """nanocodec, builtin, a Hub name or a .nemo file. Unset: what tokenised rows say made them, or nanocodec."""
    audio: AudioConfig = AudioConfig()
    validation_share: float | None = Field(default=None, ge=0, le=0.5)
    """The share of texts held out. Unset: 5%; less above 40,000 rows, up to 15% under 280, and none under 20."""
    transcriber: str = "openai/whisper-large-v3-turbo"
    """The recogniser that aligns recordings with a text, or transcribes them."""
    detect_speech: bool = True
    """Leave music and noise out of recordings that have no transcripts. false keeps singing, for example."""
    keep_voice: PositiveInt | None = None
    """Where one speaker's clips hold several voices, keep only this one. 1 is the one that speaks the most."""
    keep_speaker: str | None = None
    """Keep one person's clips: a speaker's name, or main for whoever has two thirds of the speech."""
    check: TranscriptCheck = TranscriptCheck()
    min_quality: float | None = Field(default=None, ge=0, le=5)
    """Set aside clips that DNSMOS rates lower than this, such as 3, on its scale of 1 to 5. 0 only stores scores."""
    filter: Function | None = None
    """Your own function, as FILE.py:NAME, that is given each clip and returns whether to keep it."""
    shrink: bool = False
    """Bring the corpus up to date even if many of its recordings can no longer be found."""
    workers: PositiveInt | None = None
    """Encoding processes. Unset: one for each core, or two for each GPU."""
    ray: str | None = None
    """Do the work on a Ray cluster: its head's HOST:PORT, auto for the one that this node is in, or local."""

    def check_offline(self, prefix: str = "") -> None:
        super().check_offline(prefix)
        if self.ray and not find_spec("ray"):
            raise missing_extra("ray", f"{prefix}ray= runs on Ray")
        if self.min_quality is not None and not find_spec("speechmos"):
            raise missing_extra("eval", f"{prefix}min_quality= rates clips with DNSMOS")

    @field_validator("ray")
    @classmethod
    def _is_an_address(cls, address: str | None) -> str | None:
        if address not in (None, LOCAL, "auto") and not re.fullmatch(
            r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", address or ""
        ):
            raise ValueError("it must be local, auto, or the head's HOST:PORT, such as head:6379")
        return address

    @model_validator(mode="after")
    def _has_sources(self) -> "CorpusConfig":
        if not self.source and not self.sources:
            raise ValueError("source= is missing: name a folder of recordings, a manifest or a Hub dataset")
        shares = [source.share for source in self.sources.values()]
        total = sum(share or 0 for share in shares)
        if (self.source or None in shares) and total >= 1:
            raise ValueError("the shares leave nothing for the sources without one; make them add up to less than 1")
        if not self.source and None not in shares and abs(total - 1) > 0.011:
            raise ValueError("when every source has a share, the shares must add up to 1")
        if not all(re.fullmatch(r"[\w -]+", name) for name in self.sources):
            raise ValueError("a source's name may hold only letters, digits, spaces, _ and -")
        return self


class ExampleConfig(Settings):
    null_share: Share = 0.15
    """The share of rows trained with the null prefix in place of a reference."""
    reference_min_seconds: PositiveFloat = 3.0
    """A reference is another clip of the same speaker, cropped to at least this length."""
    reference_max_seconds: PositiveFloat = 15.0
    """And to at most this."""
    textless_share: float = Field(default=0.0, ge=0, le=0.5)
    """The share of rows trained without their text. A small model needs some, or guidance compares it with noise."""
    favour_short: bool = False
    """Keep every row with a short text, and sample the long ones down to half the corpus."""
    code_jitter: Share = 0.0
    """The share of input codes moved by one level, which teaches a small model to survive its own slips."""

    @model_validator(mode="after")
    def _ordered(self) -> "ExampleConfig":
        if self.reference_min_seconds > self.reference_max_seconds:
            raise ValueError("reference_min_seconds must not exceed reference_max_seconds")
        return self
