"""The checks of an evaluation: who speaks which cases, and what is measured on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gepard_train import console
from gepard_train.audio.codecs import Codec, load_codec
from gepard_train.corpus.spoken import spoken_language
from gepard_train.corpus.store import Corpus
from gepard_train.devices import choose_device
from gepard_train.errors import some
from gepard_train.evaluation.cases import EDGES, GENERAL, HELD_OUT, SHORT, TERMS, CaseSet, case_sets
from gepard_train.evaluation.config import NONE, EvalConfig
from gepard_train.evaluation.models import Models, texts_in_training
from gepard_train.evaluation.session import CANDIDATE, BySet, Journal, Session
from gepard_train.evaluation.verdict import Check
from gepard_train.model.config import read_metadata
from gepard_train.model.default_voice import DefaultVoice, voice_of
from gepard_train.model.sources import Source
from gepard_train.prompt import primary_language
from gepard_train.scoring import measures as m
from gepard_train.scoring.comparisons import BETTER, FEWEST_GROUPS, WORSE, Comparison
from gepard_train.scoring.panel import Scored
from gepard_train.synthesis.samples import Sample
from gepard_train.synthesis.voices import ReferenceVoice
from gepard_train.text.sounds import Term

VOICE = "voice and sound"
CLONING = "against cloning"
_WORDS = (m.WER, m.STANDARD_WER, m.CER, m.WORDS_ALONE, m.DIGITS_ALONE, m.CAPPED, m.CUT_SHORT)
_MEASURES = {
    HELD_OUT: (*_WORDS, m.MISSED_TERMS),
    TERMS: (m.MISSED_TERMS,),
    GENERAL: _WORDS,
    EDGES: (m.WER, m.DIGITS_ALONE, m.FAILURES),
    SHORT: (m.FAILURES,),
    VOICE: (m.SIMILARITY, m.QUALITY, m.RATE, m.PAUSES, m.PITCH_RANGE, m.SILENCE),
    CLONING: (m.SIMILARITY, m.WER),
}
# What each check shows, and what it does not.
COVERAGE = {
    HELD_OUT: "Your own texts that training never saw. It judges the words, and not stress, tone or accent.",
    TERMS: "Whether each term sounds as in your recordings, or as you respelt it. One wrong sound may pass.",
    GENERAL: "Ordinary sentences, some texts with several. It shows what training broke, and not your own vocabulary.",
    EDGES: "Very short, long and odd texts. They are too few to show any but a large change.",
    SHORT: "One- and two-word phrases, each said several times. It counts failures, and does not judge their tone.",
    VOICE: "Likeness to the reference, noise, pace, pauses, pitch range and the wait before speech. Not the words.",
    CLONING: "The candidate as it will be served, against the base model with a reference and no training.",
}


@dataclass(frozen=True)
class Evidence:
    models: Models
    checks: list[Check]
    notes: list[str]
    codec: Codec
    language: str
    entropies: dict[Sample, np.ndarray]
    # With `compare`: each model's samples of the held-out and general texts, by its name.
    ranked: dict[str, list[Scored]]
    # The similarity that strangers have to the references.
    other_speakers: float | None = None
    terms: Sequence[Term] = ()
    term_recordings: Mapping[str, Sample] = field(default_factory=dict)  # One for each term that has any.


# The check that shows each goal.
GOALS = {"short-phrases": SHORT, "terms": TERMS, "language": HELD_OUT}


def priced(comparisons: Sequence[Comparison], config: EvalConfig) -> list[Comparison]:
    """Where the goal is reached, intelligibility on ordinary text is the guard, and any other loss is its price."""
    goal = GOALS.get(config.goal or "")
    if not any(one.check == goal and one.measure.decides and one.outcome == BETTER for one in comparisons):
        return list(comparisons)

    def vetoes(one: Comparison) -> bool:
        is_the_guard = one.check in (HELD_OUT, GENERAL) and one.measure in (m.WER, m.CAPPED)
        return one.check == goal or (is_the_guard and -one.gain > config.guard)

    return [replace(one, is_accepted=one.outcome == WORSE and not vetoes(one)) for one in comparisons]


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
    trained = texts_in_training(set().union(*texts.values()), models.candidate, corpus)
    if trained is None and HELD_OUT in texts:
        notes.append("Whether the held-out text was in training could not be checked. Name the corpus with corpus=.")
    for name, own in texts.items():
        if seen := sorted(own & (trained or set())):
            notes.append(
                f"Warning: {len(seen)} of the {len(own)} texts under '{name}' were in training, which flatters the "
                f"candidate: {some(map(repr, seen), 3)}."
            )
    return notes


def _is_baked(voice: ReferenceVoice, source: Source) -> bool:
    waiting = voice_of(source)
    baked = waiting.description() if waiting else read_metadata(source.folder).get("voice")
    own = DefaultVoice(voice.name, voice.codes).description()
    return isinstance(baked, dict) and any(baked.get(key) == own[key] for key in ("name", "fingerprint"))


def _sentences(by_set: BySet) -> list[Scored]:
    return [*by_set.get(HELD_OUT, ()), *by_set.get(GENERAL, ())]


def _against_cloning(
    session: Session, config: EvalConfig, models: Models, sets: list[CaseSet], ours: BySet, theirs: BySet
) -> Check | None:
    """The fine-tune as it will be served, against what the base model does with a reference and no training."""
    base = models.base
    voices = [case.voice for one in sets for case in one.cases]
    if voices and all(voice and voice.enrolled for voice in voices):
        theirs = session.speak("cloning", models.candidate, config.sampling, sets)
        return Check(CLONING, _MEASURES[CLONING], _sentences(ours), _sentences(theirs))
    if not base or not base.config.slots or not voices or not all(voices):
        return None
    if base.fingerprint == models.candidate.fingerprint:
        return None
    if all(voice and _is_baked(voice, models.candidate) for voice in set(voices)):
        ours = session.speak("the baked voice", models.candidate, config.sampling, sets, clones=False)
    if base is not models.baseline or config.baseline_cfg_scale is not None:
        theirs = session.speak("cloning", base, config.sampling, sets)
    return Check(CLONING, _MEASURES[CLONING], _sentences(ours), _sentences(theirs))


def gather(config: EvalConfig, models: Models, journal: Journal) -> Evidence:
    # 1. Decide what is to be said, and load the judges.
    candidate = models.candidate
    corpus = Corpus(config.corpus) if config.corpus else None
    if corpus:
        corpus.check_codec(candidate.config.codec_id, candidate.name)
    language = config.judges.language or candidate.config.language or (corpus and spoken_language(corpus)) or "en"
    codec = load_codec(candidate.config.codec_id, str(choose_device(config.device)))
    sets = case_sets(config, candidate, corpus, codec, language)
    session = Session(config, sets, corpus, codec, language, journal)
    sets = session.sets
    notes = _notes(config, models, sets, corpus)
    for note in notes:
        console.say(note)

    # 2. The candidate and the baseline say everything.
    ours = session.speak(CANDIDATE, candidate, config.sampling, sets)
    theirs: BySet = {}
    if models.baseline:
        scale = config.sampling.cfg_scale if config.baseline_cfg_scale is None else config.baseline_cfg_scale
        sampling = config.sampling.model_copy(update={"cfg_scale": scale})
        theirs = session.speak("baseline", models.baseline, sampling, sets)
    checks = [Check(name, _MEASURES[name], samples, theirs.get(name)) for name, samples in ours.items()]

    # 3. Real speech sets the marks: what the judges make of a person, through the codec.
    strangers = session.other_speakers()
    for place, one in enumerate(sets):
        ceiling, recordings = session.real_speech(one)
        checks[place] = replace(checks[place], ceiling=ceiling, recordings=recordings, other_speakers=strangers)
    ceiling, recordings = checks[0].ceiling, checks[0].recordings
    custom = [m.custom(function.label) for function in config.measures]
    checks.append(replace(checks[0], name=VOICE, measures=[*_MEASURES[VOICE], *custom]))

    # 4. Cloning, and any other models, say the ordinary sentences. Shipped ones count only for English.
    wanted = (HELD_OUT, GENERAL) if primary_language(language) == "en" or HELD_OUT not in ours else (HELD_OUT,)
    sentences = [one for one in sets if one.name in wanted]
    ours, theirs = ({one.name: side[one.name] for one in sentences if side} for side in (ours, theirs))
    if cloning := _against_cloning(session, config, models, sentences, ours, theirs):
        checks.append(replace(cloning, ceiling=ceiling, recordings=recordings, other_speakers=strangers))
    ranked = {models.baseline.name: _sentences(theirs)} if models.baseline else {}
    ranked[candidate.name] = _sentences(ours)
    for other in models.others:
        ranked[other.name] = _sentences(session.speak(other.name, other, config.sampling, sentences))
    ranked = ranked if models.others else {}
    return Evidence(
        models,
        checks,
        notes,
        codec,
        language,
        session.entropies,
        ranked,
        strangers,
        session.terms,
        session.term_recordings,
    )
