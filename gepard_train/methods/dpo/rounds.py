"""Several rounds: what is held out from them, how each is judged, and which is kept."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from itertools import cycle
from pathlib import Path
from typing import Any

from gepard_train import console, files, migrations
from gepard_train.corpus.store import text_key
from gepard_train.errors import require
from gepard_train.methods.dpo.config import DpoConfig
from gepard_train.methods.dpo.objective import goal_of
from gepard_train.methods.rollouts import PromptSet
from gepard_train.model.sources import ROUNDS_FILE, Source
from gepard_train.scoring import measures
from gepard_train.scoring.choice import Heard
from gepard_train.scoring.config import Judges
from gepard_train.scoring.listening import Listener
from gepard_train.scoring.measures import total
from gepard_train.settings import differences
from gepard_train.synthesis.api import load
from gepard_train.synthesis.samples import Prompt
from gepard_train.synthesis.texts import read_prompts

FORMAT_VERSION = 2
_MOST_PROMPTS = 200
# Not `eval`'s default, so that the round is not chosen on the noise that it is later measured with.
_SEED_STREAM = (2**32 - 1,) * 4
_FIXED = {"validation", "sample", "judges", "reward", "pairs"}


def _lowest_hashes(names: Sequence[str], count: int) -> set[str]:
    return set(sorted(set(names), key=lambda name: hashlib.blake2b(name.encode()).digest())[:count])


def held_out(given: PromptSet, config: DpoConfig) -> tuple[PromptSet, PromptSet]:
    """What the rounds train on, and the prompts and voices that they never see."""
    settings, keys = config.validation, [text_key(prompt) for prompt in given.texts]
    if settings.prompts:
        prompts = read_prompts(settings.prompts, "validation.prompts")
        held = set(map(text_key, prompts)) if settings.hold_out else set()
    else:
        held = _lowest_hashes(keys, min(max(round(settings.prompt_share * len(set(keys))), 1), _MOST_PROMPTS))
        prompts = [prompt for prompt, key in zip(given.texts, keys, strict=True) if key in held]
    kept = [prompt for prompt, key in zip(given.texts, keys, strict=True) if key not in held]
    require(kept, "Every prompt is a validation prompt, so none is left to train on. Give more in prompts=.")
    names = [voice.name for voice in given.voices]
    speakers = _lowest_hashes(names, int(settings.voice_share * len(set(names))))
    seen, unseen = ([voice for voice in given.voices if (voice.name in speakers) == side] for side in (False, True))
    return replace(given, texts=kept, voices=seen), replace(given, texts=prompts, voices=unseen)


class Rounds:
    """The record in `rounds.json`. Round 0 is the checkpoint that they start from."""

    def __init__(self, config: DpoConfig, start: Source, given: PromptSet) -> None:
        self._config, self._path = config, config.out / ROUNDS_FILE
        self.training, self._validation = held_out(given, config)
        voices = [voice.codes.tolist() for voice in given.voices]
        content = json.dumps(
            [config.prompts and given.texts, config.validation.prompts and self._validation.texts, voices]
        )
        identity = config.model_dump(include=_FIXED) | {
            "rewards": [function.identity for function in config.rewards],
            "listen": {"judges": config.listen.judges.model_dump(include={"recogniser", "speaker"})},
            "duration": given.duration.model_dump(),
            "the checkpoint's fingerprint": start.fingerprint,
            "the fingerprint of the prompts and voices": hashlib.sha256(content.encode()).hexdigest()[:16],
        }
        self._record: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "checkpoint": start.as_base_of(config.out),
            "identity": identity,
            "validation_prompts": self._validation.texts,
            "held_out_voices": sorted({voice.name for voice in self._validation.voices}),
            "heard_by": config.listen.judges.model_dump(),
            "rounds": [],
        }
        if self._path.is_file():
            self._resume(identity, given)
        # Rounds compare only if the same judges heard them all.
        listen = config.listen.model_copy(update={"judges": Judges(**self._record["heard_by"])})
        language = listen.judges.language or given.language
        self._listener = Listener(listen, self._prompts(), language, goal_of(config), rewards=config.rewards)

    def _resume(self, identity: dict[str, Any], given: PromptSet) -> None:
        self._record = migrations.rounds_record(files.read_stamped(self._path, FORMAT_VERSION))
        changes = differences(migrations.recorded_keys(self._record["identity"]), identity)
        require(
            not changes,
            f"{self._config.out} holds rounds of other settings: {'; '.join(changes)}. Restore them, or choose "
            "another out=.",
        )
        # The shipped prompts may have grown since, which must not move a validation prompt into training.
        prompts = self._record["validation_prompts"]
        if not self._config.validation.prompts:
            held, self._validation = set(map(text_key, prompts)), replace(self._validation, texts=prompts)
            self.training = replace(self.training, texts=[p for p in given.texts if text_key(p) not in held])

    def folder(self, number: int) -> Path:
        return self._config.out / f"round-{number}"

    def config(self, number: int, source: Source) -> DpoConfig:
        """Each round has other rollouts than the one before."""
        sample = self._config.sample.model_copy(update={"seed": (self._config.sample.seed + number - 1) % 2**32})
        changes: dict[str, Any] = {
            "checkpoint": source.name,
            "out": self.folder(number),
            "sample": sample,
            "rounds": None,
        }
        # The rounds are compared on prompts and voices that none of them trained on, so each gives its last step.
        changes["listen"] = self._config.listen.model_copy(update={"enabled": False})
        return self._config.model_copy(update=changes)

    def _prompts(self) -> list[Prompt]:
        """Voices that the rounds train on take turns with those that they do not."""
        turns = cycle([cycle(voices) for voices in (self.training.voices, self._validation.voices) if voices])
        repeats = range(self._config.validation.repeats)
        texts = [prompt for prompt in self._validation.texts for _ in repeats]
        return [
            Prompt(text, next(next(turns)) if self.training.voices else None, (*_SEED_STREAM, number))
            for number, text in enumerate(texts)
        ]

    def evaluate(self, number: int, source: Source) -> None:
        """In a single pass at the serving temperature, which is what DPO is for."""
        config, rounds = self._config, self._record["rounds"]
        if number >= len(rounds) or rounds[number]["fingerprint"] != source.fingerprint:
            model = load(source.folder, config.device)
            self._listener.load_judges(source.config.codec_id, model.model.device, config.trainer.precision)
            heard, scored = self._listener.hear(model, number)
            unseen = [one for one in scored if one.sample.prompt.voice in self._validation.voices]
            rounds[number:] = [
                {
                    "round": number,
                    "fingerprint": source.fingerprint,
                    "clips": len(scored),
                    "failures_in_held_out_voices": total(measures.FAILURES, unseen),
                    **{name: value for name, value in asdict(heard).items() if name != "step"},
                }
            ]
            files.write_json(self._path, self._record)
        found = rounds[number]
        unseen_share = found["failures_in_held_out_voices"]
        apart = "" if unseen_share is None else f" ({unseen_share:.1%} in held-out voices)"
        likeness = "" if found.get("similarity") is None else f"; similarity {found['similarity']:.3f}"
        console.say(
            f"{f'After round {number}' if number else 'Before DPO'}, {found['failures']:.1%} of {found['clips']:,} "
            f"validation clips fail{apart}; WER {found['wer']:.1%}{likeness}."
            + (f" Your rewards average {found['reward']:.3g}." if config.rewards else "")
        )

    def heard(self, count: int) -> list[Heard]:
        """The start and the first rounds. The record may hold more, from a command that asked for more rounds."""
        names = {field.name for field in fields(Heard)}
        return [
            Heard(one["round"], **{name: one[name] for name in names & one.keys()})
            for one in self._record["rounds"][:count]
        ]

    def record_best(self, number: int) -> None:
        files.write_json(self._path, self._record | {"best": number})
