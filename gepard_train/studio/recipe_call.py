"""The `run` command that makes a voice. The Data and Train screens each set some of its keys."""

import shlex
import shutil
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

from gepard_train import files
from gepard_train.audio.codecs import BUILTIN_ID
from gepard_train.corpus.store import Corpus
from gepard_train.errors import GepardError, first_line, require
from gepard_train.files import shipped
from gepard_train.model.sources import BUILTIN
from gepard_train.pipeline.recipes import Planned, Recipe, planned_stages, read_recipe
from gepard_train.pipeline.records import Keys, StageRecord, read_command, write_command
from gepard_train.studio import calls, jobs
from gepard_train.studio.workspace import Voice

PUBLISHED = "nineninesix/gepard-1.0"
_QUICK_EVALUATION = calls.keys_of(
    ["eval.limit=60", "eval.edges=none", "eval.short=none", "eval.judges.quality=false", "eval.players=4"]
)
_SAME_SPEAKERS = "corpus.same_speakers"
# The keys that the screens have controls for, or that the studio sets itself.
_OWN_KEYS = (
    "recipe",
    "out",
    "source",
    "checkpoint",
    "speaker",
    "keep_speaker",
    "polish",
    "stop_after",
    "dry_run",
    _SAME_SPEAKERS,
)
# Keys of the `run` command, which are no inputs of its recipe.
_OF_THE_COMMAND = ("skip", "redo", "config_dir")


@cache
def recipe_names() -> list[str]:
    """The shipped recipes that adapt a base model to one list of sources."""
    recipes = {path.stem: read_recipe(path.stem) for path in sorted(shipped("recipes").glob("*.yaml"))}
    names = [
        name
        for name, recipe in recipes.items()
        if "checkpoint" in recipe.inputs and recipe.stages.get("corpus", {}).get("source") == "$source"
    ]
    return sorted(names, key=lambda name: name != "voice")


def _default_base(voice: Voice) -> str:
    if voice.has_corpus:
        return BUILTIN if Corpus(voice.corpus).codec_id == BUILTIN_ID else PUBLISHED
    return PUBLISHED if find_spec("nemo") and shutil.which("nvidia-smi") else BUILTIN


def _config_dir(keys: Keys) -> Path | None:
    return Path(keys["config_dir"][-1]).expanduser() if "config_dir" in keys else None


def _typed_keys(text: str) -> Keys:
    try:
        keys = calls.keys_of(shlex.split(text))
    except ValueError as error:
        raise GepardError(f"The further keys cannot be read ({first_line(error)}). Check their quotes.") from None
    for key in keys:
        require(key not in _OWN_KEYS, f"The studio sets {key}= itself. Take it out of the further keys.")
    return keys


@dataclass(frozen=True)
class RecipeCall:
    voice: Voice
    recipe: str
    base: str
    folders: list[str]  # The sources, but for the voice's own uploads and recordings.
    speaker: str | None  # The name that every clip gets. None keeps those of the sources.
    keep_speaker: str | None  # As it was given. None leaves it to the recipe.
    is_quick: bool
    polishes: bool
    further: Keys

    @classmethod
    def last_of(cls, voice: Voice) -> "RecipeCall":
        """As it was last given, here or in a shell."""
        recipe, keys = read_command(voice.folder) or ("voice", {})
        inputs = read_recipe(recipe, _config_dir(keys)).inputs
        own = (voice.uploads.resolve(), voice.recorded.resolve())
        speaker = (keys.pop("corpus.speaker", None) or keys.get("speaker") or [inputs.get("speaker", "null")])[-1]
        is_quick = all(keys.get(key) == value for key, value in _QUICK_EVALUATION.items())
        left_out = (*_OWN_KEYS, *(_QUICK_EVALUATION if is_quick else ()))
        is_new = "source" not in keys
        base = keys.get("checkpoint", [None if is_new else inputs.get("checkpoint")])[-1] or _default_base(voice)
        return cls(
            voice,
            recipe,
            base=base,
            folders=[source for source in keys.get("source", []) if Path(source).resolve() not in own],
            speaker=None if speaker == "null" else speaker,
            keep_speaker=keys["keep_speaker"][-1] if "keep_speaker" in keys else None,
            # On a CPU, the whole evaluation would take longer than the training.
            is_quick=is_quick or (is_new and base == BUILTIN),
            polishes=str(keys.get("polish", [inputs.get("polish")])[-1]).lower() == "true",
            further={key: values for key, values in keys.items() if key not in left_out},
        )

    def with_typed(self, base: str | None, further: str) -> "RecipeCall":
        require(base and base.strip(), "Choose a base model.")
        return replace(self, base=str(base).strip(), further=_typed_keys(further))

    @property
    def definition(self) -> Recipe:
        return read_recipe(self.recipe, _config_dir(self.further))

    @property
    def is_one_person(self) -> bool:
        return bool(self.speaker) or (self.keep_speaker or self.definition.inputs.get("keep_speaker", "null")) != "null"

    def of_one_person(self, is_so: bool) -> "RecipeCall":
        if is_so == self.is_one_person:
            return self
        if is_so:
            return replace(self, speaker=self.voice.folder.name, keep_speaker=None)
        return replace(self, speaker=None, keep_speaker="null")

    @property
    def further_text(self) -> str:
        return calls.quoted(calls.words_of(self.further))

    @property
    def sources(self) -> list[str]:
        own = (self.voice.uploads, self.voice.recorded)
        return [*self.folders, *(str(folder) for folder in own if not files.is_vacant(folder))]

    def _keys(self) -> Keys:
        require(
            not self.voice.is_only_a_corpus,
            f"{self.voice.folder} is a corpus alone, which can only be proofread here. To train on it, create a voice, "
            "and give it that folder.",
        )
        require(
            self.sources,
            "The studio does not know where this voice's recordings are. Name their folder under Data, and prepare it."
            if self.voice.has_corpus
            else "There are no recordings yet. Under Data, name a folder, upload files or record some prompts.",
        )
        inputs = self.definition.inputs
        require("polish" in inputs or not self.polishes, f"The recipe {self.recipe} has no polish. Untick that box.")
        speaker_key = "speaker" if "speaker" in inputs else "corpus.speaker"
        keys = {"source": self.sources, "checkpoint": [self.base], "out": [str(self.voice.folder)]}
        keys[speaker_key] = [self.speaker or "null"]
        if self.keep_speaker and "keep_speaker" in inputs:
            keys["keep_speaker"] = [self.keep_speaker]
        if self.polishes or str(inputs.get("polish")).lower() == "true":
            keys["polish"] = [str(self.polishes).lower()]
        if self.speaker and len(self.sources) > 1:
            keys[_SAME_SPEAKERS] = ["true"]
        return keys | (_QUICK_EVALUATION if self.is_quick else {}) | self.further

    def stages(self) -> list[Planned]:
        """Planning them finds a wrong key before anything starts."""
        keys = {key: values for key, values in self._keys().items() if key not in _OF_THE_COMMAND}
        given = {key: values[0] if len(values) == 1 else values for key, values in keys.items()}
        with calls.COMPOSING:
            return planned_stages(self.recipe, given, _config_dir(self.further))

    def arguments(self, only_prepare: bool = False) -> list[str]:
        stages = self.stages()
        words = ["run", f"recipe={self.recipe}", *calls.words_of(self._keys())]
        if only_prepare:
            on_data = list(takewhile(lambda stage: stage.kind.name in ("dataset", "inspect"), stages))
            require(on_data, f"recipe={self.recipe} does not begin with a corpus. Start it under Train.")
            words.append(f"stop_after={on_data[-1].name}")
        return words

    def _set_aside_unfinished_runs(self) -> None:
        """A recipe refuses an unfinished run that another recipe began, and a voice has no other out= to offer."""
        for stage in self.stages():
            record = StageRecord(stage.config) if hasattr(stage.config, "trainer") else None
            if record and record.has_begun and not record.result():
                earlier = files.unused_path(self.voice.folder / "earlier")
                record.set_aside(earlier, ["the recipe has changed"], keep_a_copy=False)

    def start(self, only_prepare: bool = False) -> None:
        arguments = self.arguments(only_prepare)
        jobs.check_idle(self.voice.folder)
        if self.recipe != RecipeCall.last_of(self.voice).recipe:
            self._set_aside_unfinished_runs()
        write_command(self.voice.folder, self.recipe, self._keys())
        jobs.start(self.voice.folder, arguments)

    def time(self) -> None:
        jobs.start(self.voice.folder, [*self.arguments(), jobs.DRY_RUN])
