"""Several rounds: what is held out from them, how each is judged, and which is kept."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

from gepard_train import console, files
from gepard_train.corpus.store import text_key
from gepard_train.devices import choose_device
from gepard_train.errors import require
from gepard_train.model.sources import ROUNDS_FILE, Source
from gepard_train.preference.config import DpoConfig
from gepard_train.preference.planning import Material
from gepard_train.preference.scoring import load_panel
from gepard_train.scoring import measures
from gepard_train.scoring.measures import total
from gepard_train.scoring.scores import generate_and_score
from gepard_train.settings import IF_UNRECORDED, differences
from gepard_train.synthesis.api import load
from gepard_train.synthesis.samples import Prompt
from gepard_train.synthesis.texts import read_prompts

FORMAT_VERSION = 1
_MOST_PROMPTS = 200
# Not `eval`'s default, so that the round is not chosen on the noise that it is later measured with.
_SEED_STREAM = (2**32 - 1,) * 4
# With a user's rewards, a round may fail or err this much more than the start did, and still be chosen.
_MARGIN = 0.02
# A round may lose this much speaker similarity, and still be chosen.
_SIMILARITY_MARGIN = 0.02
_FIXED = {"validation", "sample", "judges", "reward", "pairs"}


def _lowest_hashes(names: Sequence[str], count: int) -> set[str]:
    return set(sorted(set(names), key=lambda name: hashlib.blake2b(name.encode()).digest())[:count])


def held_out(material: Material, config: DpoConfig) -> tuple[Material, Material]:
    """What the rounds train on, and the prompts and voices that they never see."""
    settings, keys = config.validation, [text_key(prompt) for prompt in material.prompts]
    if settings.prompts:
        prompts = read_prompts(settings.prompts, "validation.prompts")
        held = set(map(text_key, prompts)) if settings.hold_out else set()
    else:
        held = _lowest_hashes(keys, min(max(round(settings.prompt_share * len(set(keys))), 1), _MOST_PROMPTS))
        prompts = [prompt for prompt, key in zip(material.prompts, keys, strict=True) if key in held]
    kept = [prompt for prompt, key in zip(material.prompts, keys, strict=True) if key not in held]
    require(kept, "Every prompt is a validation prompt, so none is left to train on. Give more in prompts=.")
    names = [voice.name for voice in material.voices]
    speakers = _lowest_hashes(names, int(settings.voice_share * len(set(names))))
    seen, unseen = ([voice for voice in material.voices if (voice.name in speakers) == side] for side in (False, True))
    return replace(material, prompts=kept, voices=seen), replace(material, prompts=prompts, voices=unseen)


def _keeps_the_voice(one: dict[str, Any], start: dict[str, Any]) -> bool:
    """Similarity is not measured without voices or a speaker judge, and older records lack it."""
    now, before = one.get("similarity"), start.get("similarity")
    return now is None or before is None or now >= before - _SIMILARITY_MARGIN


def best_round(rounds: list[dict[str, Any]], by_reward: bool) -> int:
    """Of the rounds that keep the voice: the fewest failures, then the lowest WER, then the earliest.

    A user's reward says what they want, so with one it is the highest reward among the rounds that are no worse.
    """
    rounds = [one for one in rounds if _keeps_the_voice(one, rounds[0])]
    if not by_reward:
        return min(rounds, key=lambda one: (one["failures"], one["wer"]))["round"]
    no_worse = [one for one in rounds if all(one[name] <= rounds[0][name] + _MARGIN for name in ("failures", "wer"))]
    return max(no_worse, key=lambda one: one["reward"])["round"]


class Rounds:
    """The record in `rounds.json`. Round 0 is the checkpoint that they start from."""

    def __init__(self, config: DpoConfig, start: Source, material: Material) -> None:
        self._config, self._path = config, config.out / ROUNDS_FILE
        self.training, self._validation = held_out(material, config)
        voices = [voice.codes.tolist() for voice in material.voices]
        content = json.dumps(
            [config.prompts and material.prompts, config.validation.prompts and self._validation.prompts, voices]
        )
        identity = config.model_dump(include=_FIXED) | {
            "rewards": [function.identity for function in config.rewards],
            "duration": material.duration.model_dump(),
            "the checkpoint's fingerprint": start.fingerprint,
            "the fingerprint of the prompts and voices": hashlib.sha256(content.encode()).hexdigest()[:16],
        }
        self._record: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "checkpoint": start.as_base_of(config.out),
            "identity": identity,
            "validation_prompts": self._validation.prompts,
            "held_out_voices": sorted({voice.name for voice in self._validation.voices}),
            "rounds": [],
        }
        if self._path.is_file():
            self._resume(identity, material)

    def _resume(self, identity: dict[str, Any], material: Material) -> None:
        self._record = files.read_stamped(self._path, FORMAT_VERSION)
        changes = differences(IF_UNRECORDED | self._record["identity"], identity)
        require(
            not changes,
            f"{self._config.out} holds rounds of other settings: {'; '.join(changes)}. Restore them, or choose "
            "another out=.",
        )
        # The shipped prompts may have grown since, which must not move a validation prompt into training.
        prompts = self._record["validation_prompts"]
        if not self._config.validation.prompts:
            held, self._validation = set(map(text_key, prompts)), replace(self._validation, prompts=prompts)
            self.training = replace(self.training, prompts=[p for p in material.prompts if text_key(p) not in held])

    def folder(self, number: int) -> Path:
        return self._config.out / f"round-{number}"

    def config(self, number: int, source: Source) -> DpoConfig:
        """Each round has other rollouts than the one before."""
        sample = self._config.sample.model_copy(update={"seed": (self._config.sample.seed + number - 1) % 2**32})
        changes = {"checkpoint": source.name, "out": self.folder(number), "sample": sample, "rounds": None}
        return self._config.model_copy(update=changes)

    def _prompts(self) -> list[Prompt]:
        """Voices that the rounds train on take turns with those that they do not."""
        turns = cycle([cycle(voices) for voices in (self.training.voices, self._validation.voices) if voices])
        repeats = range(self._config.validation.repeats)
        texts = [prompt for prompt in self._validation.prompts for _ in repeats]
        return [
            Prompt(text, next(next(turns)) if self.training.voices else None, (*_SEED_STREAM, number))
            for number, text in enumerate(texts)
        ]

    def evaluate(self, number: int, source: Source) -> None:
        """In a single pass at the serving temperature, which is what DPO is for."""
        config, rounds = self._config, self._record["rounds"]
        if number >= len(rounds) or rounds[number]["fingerprint"] != source.fingerprint:
            device = str(choose_device(config.device))
            panel = load_panel(config, source, device, compares_voices=bool(self.training.voices))
            model = load(source.folder, device)
            scored = generate_and_score(
                f"round {number}", model, self._prompts(), panel, self.training.duration, config.batch_size
            )
            unseen = [one for one in scored if one.sample.prompt.voice in self._validation.voices]
            rounds[number:] = [
                {
                    "round": number,
                    "fingerprint": source.fingerprint,
                    "clips": len(scored),
                    "failures": total(measures.FAILURES, scored),
                    "failures_in_held_out_voices": total(measures.FAILURES, unseen),
                    "wer": total(measures.WER, scored),
                    "similarity": total(measures.SIMILARITY, scored),
                    "reward": fmean(sum(one.score.custom.values()) for one in scored),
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

    def figures(self, number: int) -> dict[str, Any]:
        return {name: self._record["rounds"][number][name] for name in ("round", "failures", "wer")}

    def best(self, count: int) -> int:
        """Of the first `count`. The record may hold more, from a command that asked for more rounds."""
        return best_round(self._record["rounds"][:count], by_reward=bool(self._config.rewards))

    def record_best(self, number: int) -> None:
        files.write_json(self._path, self._record | {"best": number})
