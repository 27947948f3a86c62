"""The five checks: who speaks which cases, and what is measured on them."""

from dataclasses import dataclass, replace
from pathlib import Path

from gepard_train import console
from gepard_train.audio.codecs import Codec, load_codec
from gepard_train.audio.reading import read_recording
from gepard_train.corpus.store import Corpus
from gepard_train.devices import choose_device, release_memory
from gepard_train.errors import some
from gepard_train.evaluation import history
from gepard_train.evaluation import measures as m
from gepard_train.evaluation.bootstrap import FEWEST_GROUPS
from gepard_train.evaluation.cases import EDGES, GENERAL, HELD_OUT, SHORT, TERMS, CaseSet, case_sets
from gepard_train.evaluation.comparisons import Check
from gepard_train.evaluation.config import NONE, EvalConfig
from gepard_train.evaluation.listening import Listener
from gepard_train.evaluation.models import Models
from gepard_train.evaluation.takes import Speaker, Studio, Take
from gepard_train.evaluation.voices import Voice
from gepard_train.model.config import read_metadata, trained_languages
from gepard_train.model.default_voice import DefaultVoice, voice_of
from gepard_train.model.sources import Source
from gepard_train.prompt import primary_language
from gepard_train.synthesis.api import load
from gepard_train.synthesis.config import Sampling

VOICE, CLONING = "voice and sound", "against cloning"
_WORDS = (m.WER, m.CER, m.WORDS_ALONE, m.DIGITS_ALONE, m.CAPPED)
_MEASURES = {
    HELD_OUT: (*_WORDS, m.MISSED_TERMS),
    TERMS: (m.MISSED_TERMS,),
    GENERAL: _WORDS,
    EDGES: (m.WER, m.DIGITS_ALONE, m.FAILURES),
    SHORT: (m.FAILURES,),
    VOICE: (m.SIMILARITY, m.QUALITY, m.RATE, m.SILENCE),
    CLONING: (m.SIMILARITY, m.WER),
}
Takes = dict[str, list[Take]]


@dataclass(frozen=True)
class Evidence:
    models: Models
    checks: list[Check]
    notes: list[str]
    codec: Codec
    language: str


def _english_tag(source: Source) -> str:
    """What it was given before English text in training: a replayed corpus has its own tag, or none."""
    tags = trained_languages(source.config.language, read_metadata(source.folder))
    return next((tag for tag in tags if primary_language(tag) == "en"), "")


class _Session:
    def __init__(self, config: EvalConfig, sets: list[CaseSet], codec: Codec, language: str) -> None:
        self._config, self._codec, self._language = config, codec, language
        has_voices = any(case.voice for one in sets for case in one.cases)
        judges = config.judges.model_copy(update={} if has_voices else {"speaker": None})
        self._listener = Listener(judges, language, codec, choose_device(config.device), config.judges.quality)
        self._studio = Studio(self._listener, config.duration, config.seed, config.batch_size)
        self.main = sets[0]

    def speak(self, role: str, source: Source, sampling: Sampling, sets: list[CaseSet], clones: bool = True) -> Takes:
        """One model at a time is in memory."""
        speaker = Speaker(
            role, load(source.folder, self._config.device), sampling, None, clones and source.config.slots > 0
        )
        takes = {}
        for one in sets:
            self._listener.listen_for("en" if one.is_shipped else self._language)
            asked = replace(
                speaker, name=f"{role}, {one.name}", language=_english_tag(source) if one.is_shipped else None
            )
            takes[one.name] = self._studio.record(asked, one.cases, quality=one is self.main)
        del speaker, asked
        release_memory()
        return takes

    def real_speech(self) -> tuple[list[Take], list[Take]]:
        """Through the codec, which is the best that any model can do, and as recorded."""
        self._listener.listen_for(self._language)
        cases = [case for case in self.main.cases if case.recording is not None]
        sounds = [case.recording for case in cases if case.recording is not None]
        codes = [self._codec.encode(read_recording(s).samples) if isinstance(s, Path) else s for s in sounds]
        ceiling = self._studio.takes_of("the codec's ceiling", codes, cases, quality=True)
        are_files = all(isinstance(sound, Path) for sound in sounds)
        return ceiling, self._studio.takes_of("the recordings", sounds, cases, quality=True) if are_files else []


def _notes(config: EvalConfig, models: Models, sets: list[CaseSet], corpus: Corpus | None) -> list[str]:
    notes, by_name = [], {one.name: one for one in sets}
    if models.baseline is None and config.baseline != NONE:
        notes.append("No model that it was trained from was found, so nothing is compared. Name one with baseline=.")
    if HELD_OUT not in by_name:
        notes.append("There is no held-out text, so this says little about your own use. Give texts= or corpus=.")
    if not any(case.voice for one in sets for case in one.cases):
        notes.append("There is no reference, so the default voice speaks and similarity is not measured. Give voices=.")
    texts = {name: {case.text for case in by_name[name].cases} for name in (HELD_OUT, SHORT) if name in by_name}
    if models.baseline and 0 < len(texts.get(HELD_OUT, ())) < FEWEST_GROUPS:
        notes.append(
            f"Under {FEWEST_GROUPS} held-out texts give no interval, and no verdict on them. Give more in texts=."
        )
    trained = history.texts_in_training(set().union(*texts.values()), models.candidate, corpus)
    if trained is None and HELD_OUT in texts:
        notes.append("Whether the held-out text was in training could not be checked. Name the corpus with corpus=.")
    for name, own in texts.items():
        if seen := sorted(own & (trained or set())):
            notes.append(
                f"Warning: {len(seen)} of the {len(own)} texts under '{name}' were in training, which flatters the "
                f"candidate: {some(map(repr, seen), 3)}."
            )
    return notes


def _is_baked(voice: Voice, source: Source) -> bool:
    waiting = voice_of(source)
    baked = waiting.description() if waiting else read_metadata(source.folder).get("voice")
    own = DefaultVoice(voice.name, voice.codes).description()
    return isinstance(baked, dict) and any(baked.get(key) == own[key] for key in ("name", "fingerprint"))


def _against_cloning(session: _Session, config: EvalConfig, models: Models, ours: Takes, theirs: Takes) -> Check | None:
    """The fine-tune as it will be served, against what the base model does with a reference and no training."""
    main, base = session.main, models.base
    if not base or not base.config.slots or main.name != HELD_OUT or not all(case.voice for case in main.cases):
        return None
    if base.fingerprint == models.candidate.fingerprint:
        return None
    if all(case.voice and _is_baked(case.voice, models.candidate) for case in main.cases):
        ours = session.speak("the baked voice", models.candidate, config.sampling, [main], clones=False)
    if base is not models.baseline or config.baseline_cfg_scale is not None:
        theirs = session.speak("cloning", base, config.sampling, [main])
    return Check(CLONING, _MEASURES[CLONING], ours[HELD_OUT], theirs[HELD_OUT])


def gather(config: EvalConfig, models: Models) -> Evidence:
    candidate, corpus = models.candidate, Corpus(config.corpus) if config.corpus else None
    if corpus:
        corpus.check_codec(candidate.config.codec_id, candidate.name)
    language = config.judges.language or candidate.config.language or "en"
    codec = load_codec(candidate.config.codec_id, str(choose_device(config.device)))
    sets = case_sets(config, candidate, corpus, codec, language)
    session = _Session(config, sets, codec, language)
    notes = _notes(config, models, sets, corpus)
    for note in notes:
        console.say(note)
    ours, theirs = session.speak("candidate", candidate, config.sampling, sets), {}
    if models.baseline:
        scale = config.sampling.cfg_scale if config.baseline_cfg_scale is None else config.baseline_cfg_scale
        theirs = session.speak(
            "baseline", models.baseline, config.sampling.model_copy(update={"cfg_scale": scale}), sets
        )
    checks = [Check(name, _MEASURES[name], takes, theirs.get(name)) for name, takes in ours.items()]
    ceiling, recordings = session.real_speech()
    checks[0] = replace(checks[0], ceiling=ceiling, recordings=recordings)
    checks.append(replace(checks[0], name=VOICE, measures=_MEASURES[VOICE]))
    if cloning := _against_cloning(session, config, models, ours, theirs):
        checks.append(replace(cloning, ceiling=ceiling, recordings=recordings))
    return Evidence(models, checks, notes, codec, language)
