"""Whether vLLM-Omni will serve a checkpoint as it was trained, and how to start it."""

import shlex
from typing import Any, NamedTuple

from pydantic import ValidationError

from gepard_train import hub
from gepard_train.audio.codecs import BUILTIN_ID
from gepard_train.errors import GepardError, first_line
from gepard_train.export import rules
from gepard_train.export.contents import Contents
from gepard_train.scrubbing import scrubbed_text

RULE_COUNT = len(rules.FIRST) + len(rules.OTHERS)
# Omni's own file, wherever it is installed. Without it, Omni picks the wrong pipeline.
_FIND_OMNI = 'import importlib.util as u; print(*u.find_spec("vllm_omni").submodule_search_locations)'
_DEPLOY_CONFIG = f"\"$(python -c '{_FIND_OMNI}')/deploy/gepard.yaml\""
_DEPLOY_POSITIONS = 4_096


class Failure(NamedTuple):
    rule: str
    fault: str

    def __str__(self) -> str:
        return f"[{self.rule}] {self.fault}"


def _faults(rule: rules.Rule, found: Contents) -> list[str]:
    try:
        return list(rule(found))
    except GepardError as error:
        return [str(error)]
    except KeyError as error:
        return [f"The configs lack the key {error}. Restore them from the source."]
    except ValidationError as error:
        problem = error.errors()[0]
        return [f"'{problem['loc'][0]}' in the configs: {problem['msg']}. Correct it."]
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        return [f"The configs are malformed ({first_line(error)}). Restore them from the source."]


def failures(found: Contents) -> list[Failure]:
    for group in (*([rule] for rule in rules.FIRST), rules.OTHERS):
        named = {fault: rule.__name__.replace("_", "-") for rule in reversed(group) for fault in _faults(rule, found)}
        if named:  # A fault that trips several rules is told once.
            return [Failure(rule, fault) for fault, rule in reversed(named.items())]
    return []


def check(found: Contents, subject: str) -> None:
    if broken := failures(found):
        raise GepardError(f"{subject} fails verification. {' '.join(map(str, broken))}")


def codec_obstacle(found: Contents) -> str | None:
    """Why Omni cannot turn this checkpoint's frames into audio, if it cannot."""
    name = found.gepard["codec"]["codec_id"]
    if name.startswith(BUILTIN_ID.partition("/")[0] + "/"):
        return "It uses the built-in codec, which vLLM-Omni cannot decode: Omni has only NeMo codecs."
    if name.endswith(".nemo") or not hub.HUB_NAME.fullmatch(name) or "@" in name:
        return (
            f"Its codec is {scrubbed_text(name)}, and vLLM-Omni loads a codec only by a plain Hub name. If "
            "that codec has one, give it to `gepard-train merge` as codec=."
        )
    return None


def _our_section(found: Contents) -> dict[str, Any]:
    ours = found.gepard.get("gepard_train")
    return ours if isinstance(ours, dict) else {}


def language(found: Contents) -> str | None:
    return _our_section(found).get("language")


def cautions(found: Contents) -> list[str]:
    """What is allowed, and yet makes Omni behave otherwise than `speak`."""
    notes = [obstacle] if (obstacle := codec_obstacle(found)) else []
    if not obstacle and (tag := language(found)):
        notes.append(f"It was trained with a language tag, which Omni does not add. Begin every text with '{tag}: '.")
    if not obstacle and _our_section(found).get("normalise", True):
        notes.append("Omni does not write numbers out in words. Send it what `gepard_train.normalise(text)` returns.")
    if not obstacle and _our_section(found).get("lexicon"):
        notes.append("It carries a lexicon, which Omni does not apply. `gepard-train serve` does.")
    if (threshold := found.gepard.get("stop_threshold", 0.5)) != 0.5:
        notes.append(f"Its stop_threshold is {threshold}. Omni follows that; gepard-train stops at 0.5.")
    if "auto_map" in found.backbone or any(b"auto_map" in p.read_bytes() for p in found.folder.glob("tok*config.json")):
        notes.append("Its configs name code of its own (auto_map), which Omni would run. Read that code first.")
    return notes


def serving_command(found: Contents, name: str | None = None) -> str:
    """For a POSIX shell. `name` is the repo that it is about to be."""
    source = found.source
    if name is None:
        # The commit that was checked, in place of a branch that may move.
        pinned = f"{hub.split_revision(source.name)[0]}@{source.folder.name}"
        name = pinned if source.hub_name and not source.is_builtin else str(source.folder.absolute())
    if codec_obstacle(found):
        return shlex.join(["gepard-train", "serve", f"checkpoint={name}"])
    model, revision = hub.split_revision(name) if hub.HUB_NAME.fullmatch(name) else (name, None)
    words = ["vllm", "serve", model, "--omni", "--host", "127.0.0.1", *(["--revision", revision] if revision else [])]
    if found.tensors["model.embed_tokens.weight"].dtype == "F32":  # The deploy config would cast it to bf16.
        words += ["--dtype", "float32"]
    if isinstance(most := found.backbone.get("max_position_embeddings"), int) and most < _DEPLOY_POSITIONS:
        words += ["--max-model-len", str(most)]
    return f"{shlex.join(words)} --deploy-config {_DEPLOY_CONFIG}"
