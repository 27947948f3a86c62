"""The `run` command that makes a voice, from the studio's fields and back to them."""

import hashlib
import os
import re
import shlex
import shutil
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from string import Template

from gepard_train import files
from gepard_train.audio.codecs import BUILTIN_ID
from gepard_train.corpus.store import Corpus
from gepard_train.errors import GepardError, first_line, require
from gepard_train.model.sources import BUILTIN
from gepard_train.pipeline.recipes import Planned, Recipe, planned_stages, read_recipe
from gepard_train.pipeline.records import Keys, StageRecord, read_command, write_command
from gepard_train.settings import flattened
from gepard_train.studio import calls, jobs
from gepard_train.studio.wording import reworded
from gepard_train.studio.workspace import Voice
from gepard_train.synthesis.texts import read_prompts
from gepard_train.text.terms import read_terms

PUBLISHED = "nineninesix/gepard-1.0"
_QUICK_EVALUATION = calls.keys_of(
    ["eval.limit=60", "eval.edges=none", "eval.short=none", "eval.judges.quality=false", "eval.players=4"]
)
_SAME_SPEAKERS = "corpus.same_speakers"
_SHRINK = "corpus.shrink"
# A source that `source=` cannot take gets keys of its own, and a name by its place among all the sources.
_KEY_OF_A_SOURCE = re.compile(r"corpus\.sources\.folder-(?P<number>\d+)\.(?P<key>.+)")
_READERS_OF_LISTS = {"terms": read_terms, "prompts": read_prompts}
# The keys that the screens have controls for, or that the studio sets itself.
_OWN_KEYS = (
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


@dataclass(frozen=True)
class Purpose:
    """One of the jobs that the studio offers."""

    title: str
    advice: str
    input_key: str | None = None  # The recipe's input that has a field.
    is_judged_by_minutes: bool = True


PURPOSES = {
    "voice": Purpose(
        "A voice and its delivery",
        "The model learns to sound like one person, at their pace. Bring 20 minutes or more of their speech.",
    ),
    "short-phrases": Purpose(
        "Short phrases",
        'The model learns to say replies such as "Yes." reliably. Bring recordings with some of them.',
        "prompts",
        is_judged_by_minutes=False,
    ),
    "vocabulary": Purpose(
        "Names and jargon",
        "The model learns to say your terms as your recordings do. Bring several sentences with each term.",
        "terms",
        is_judged_by_minutes=False,
    ),
    "new-language": Purpose(
        "A new language",
        "The model learns another language, and keeps its English. Bring hours of speech in that language.",
        "language",
    ),
}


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


def _entry_of_source(recipe: Recipe) -> str:
    """The start of the keys that apply to the user's recordings. A recipe may mix in other speech beside them."""
    own = next((key for key, value in flattened(recipe.stages.get("corpus", {})).items() if value == "$source"), "")
    return f"corpus.{own.removesuffix('path')}" if own.endswith(".path") else "corpus."


def _name_of_source(source: str, taken: set[str]) -> str:
    """As `dataset` names it."""
    place = Path(os.path.abspath(Path(source).expanduser()))
    if place.is_file() and place.suffix != ".parquet":
        return f"{place.parent.name}-{place.stem}" if place.parent.name in taken else place.parent.name
    return place.name.removesuffix(".parquet")


def _sources_in(keys: Keys) -> list[str]:
    sources = list(keys.get("source", []))
    named = filter(None, map(_KEY_OF_A_SOURCE.fullmatch, keys))
    for number, key in sorted((int(found["number"]), found[0]) for found in named if found["key"] == "path"):
        sources.insert(number - 1, keys[key][-1])
    return sources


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
    own_input: str | None = None  # The value of `input_key`.

    @classmethod
    def last_of(cls, voice: Voice) -> "RecipeCall":
        """As it was last given, here or in a shell."""
        recipe, keys = read_command(voice.folder) or ("voice", {})
        definition = read_recipe(recipe, _config_dir(keys))
        inputs = definition.inputs
        own = (voice.uploads.resolve(), voice.recorded.resolve())
        speaker = keys.pop(f"{_entry_of_source(definition)}speaker", None) or keys.get("speaker")
        speaker = speaker or [inputs.get("speaker", "null")]
        is_quick = all(keys.get(key) == value for key, value in _QUICK_EVALUATION.items())
        # Going on without lost recordings is agreed to once, and not for every later build.
        left_out = (*_OWN_KEYS, _SHRINK, *(_QUICK_EVALUATION if is_quick else ()))
        is_new = "source" not in keys
        base = keys.get("checkpoint", [None if is_new else inputs.get("checkpoint")])[-1] or _default_base(voice)
        call = cls(
            voice,
            recipe,
            base=base,
            folders=[source for source in _sources_in(keys) if Path(source).resolve() not in own],
            speaker=None if speaker[-1] == "null" else speaker[-1],
            keep_speaker=keys["keep_speaker"][-1] if "keep_speaker" in keys else None,
            # On a CPU, the whole evaluation would take longer than the training.
            is_quick=is_quick or (is_new and base == BUILTIN),
            polishes=str(keys.get("polish", [inputs.get("polish")])[-1]).lower() == "true",
            further={key: keys[key] for key in keys if key not in left_out and not _KEY_OF_A_SOURCE.fullmatch(key)},
        )
        return call._with_input_in_its_field()

    @property
    def input_key(self) -> str | None:
        return PURPOSES[self.recipe].input_key if self.recipe in PURPOSES else None

    def _with_input_in_its_field(self) -> "RecipeCall":
        """A list that a shell named stays a key, so that the user's own file goes on counting."""
        if self.input_key not in self.further:
            return self
        value = self.further[self.input_key][-1]
        is_ours = Path(value).is_file() and Path(value).resolve().parent == self.voice.lists.resolve()
        if self.input_key in _READERS_OF_LISTS and not is_ours:
            return self
        return replace(self, own_input=value, further={k: v for k, v in self.further.items() if k != self.input_key})

    @property
    def typed_input(self) -> str:
        if self.own_input and self.input_key in _READERS_OF_LISTS:
            return Path(self.own_input).read_text(encoding="utf-8").strip().replace("\t", " = ")
        return self.own_input or ""

    def with_input(self, typed: str) -> "RecipeCall":
        """A list gets a file that is named by what it holds, so that typing changes nothing under a running job."""
        key, typed = self.input_key, typed.strip()
        if not (key and typed):
            return replace(self, own_input=None)
        require(key not in self.further, f"Advanced has {key}= too. Take it out there, or empty the field.")
        if key not in _READERS_OF_LISTS:
            return replace(self, own_input=typed)
        # In a browser, the Tab key leaves the field.
        typed = re.sub(r"(?m)^([^\t=\n]*?) *= *", "\\1\t", typed) if key == "terms" else typed
        path = self.voice.lists / f"{key}-{hashlib.sha256(typed.encode(errors='replace')).hexdigest()[:8]}.txt"
        if not path.is_file():
            files.write_text(path, typed + "\n")
        try:
            _READERS_OF_LISTS[key](path, key)
        except GepardError as error:
            path.unlink()
            raise GepardError(re.sub(f"({key}=)?{re.escape(str(path))}", "The list", str(error))) from None
        return replace(self, own_input=str(path))

    def with_typed(self, base: str | None, further: str) -> "RecipeCall":
        require(base and base.strip(), "Choose a base model.")
        keys = _typed_keys(further)
        recipe = keys.pop("recipe", [self.recipe])[-1]
        return replace(self, recipe=recipe, base=str(base).strip(), further=keys)

    def reworded(self, message: str, stage: str | None = "corpus") -> str:
        """A message of one of its stages, for the screen."""
        return reworded(message, self.definition, stage)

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
        every = [*self.folders, *(str(folder) for folder in own if not files.is_vacant(folder))]
        return list({Path(source).expanduser().resolve(): source for source in every}.values())

    def _keys_of_sources(self, recipe: Recipe) -> Keys:
        """`source=` refuses two folders with the same last name, and in some recipes takes only one."""
        entry = _entry_of_source(recipe)
        alike = {
            key.removeprefix(entry): value for key, value in flattened(recipe.stages).items() if key.startswith(entry)
        }
        inputs = recipe.inputs | {key: values[-1] for key, values in (self._input() | self.further).items()}
        speaker = [self.speaker or "null"]
        keys = {"source": [], "speaker" if "speaker" in recipe.inputs else f"{entry}speaker": speaker}
        taken: set[str] = set()
        for number, source in enumerate(self.sources, 1):
            name, own = _name_of_source(source, taken), f"corpus.sources.folder-{number}."
            if name not in taken and (entry == "corpus." or number == 1):
                keys["source"].append(source)
                taken.add(name)
                continue
            if entry != "corpus.":
                keys |= {own + key: [Template(str(value)).safe_substitute(inputs)] for key, value in alike.items()}
                keys[f"{own}speaker"] = speaker
            keys[f"{own}path"] = [source]
        return keys

    def _input(self) -> Keys:
        return {self.input_key: [self.own_input]} if self.input_key and self.own_input else {}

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
        recipe = self.definition
        inputs = recipe.inputs
        require("polish" in inputs or not self.polishes, "This job has no polish. Untick that box, under Train.")
        if key := self.input_key:
            require(
                self.own_input or key in self.further or inputs.get(key),
                f"This job needs its {key}. Fill in the field under the choice of what to teach.",
            )
        keys = self._keys_of_sources(recipe) | {"checkpoint": [self.base], "out": [str(self.voice.folder)]}
        keys |= self._input()
        if self.keep_speaker and "keep_speaker" in inputs:
            keys["keep_speaker"] = [self.keep_speaker]
        if self.polishes or str(inputs.get("polish")).lower() == "true":
            keys["polish"] = [str(self.polishes).lower()]
        if self.speaker and len(self.sources) > 1:
            keys[_SAME_SPEAKERS] = ["true"]
        if self.voice.has_lost_uploads:
            keys[_SHRINK] = ["true"]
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
            on_data = [stage.name for stage in stages if stage.kind.name in ("dataset", "inspect")]
            require(on_data, f"The recipe {self.recipe} makes no clips. Start it under Train.")
            words.append(f"stop_after={on_data[-1]}")
        return words

    def _set_aside_unfinished_runs(self) -> None:
        """A recipe refuses to resume a run that began otherwise, and a voice has no other out= to offer."""
        for stage in self.stages():
            record = StageRecord(stage.config) if hasattr(stage.config, "trainer") else None
            if record and record.has_begun and not record.result():
                earlier = files.unused_path(self.voice.folder / "earlier")
                record.set_aside(earlier, ["it starts again"], keep_a_copy=False)

    def start(self, only_prepare: bool = False, again: bool = False) -> None:
        arguments = self.arguments(only_prepare)
        jobs.check_idle(self.voice.folder)
        if again or self.recipe != RecipeCall.last_of(self.voice).recipe:
            self._set_aside_unfinished_runs()
        write_command(self.voice.folder, self.recipe, self._keys())
        jobs.start(self.voice.folder, arguments)

    def time(self) -> None:
        jobs.start(self.voice.folder, [*self.arguments(), jobs.DRY_RUN])
