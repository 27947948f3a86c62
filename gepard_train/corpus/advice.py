"""What to do about a corpus before training on it. The thresholds are rules of thumb."""

from collections.abc import Iterator

import numpy as np

from gepard_train.corpus.edits import DROPPED
from gepard_train.corpus.report import flaws
from gepard_train.corpus.selection import WRONG_TRANSCRIPT
from gepard_train.corpus.store import FEWEST_CLIPS
from gepard_train.corpus.survey import Survey

# With less, cloning does as well. docs/recording.md says what to expect of each amount.
FEWEST_MINUTES = 5
ENOUGH_MINUTES = 20


def _spread(levels: np.ndarray) -> float:
    known = levels[np.isfinite(levels)]
    return float(np.ptp(np.percentile(known, [10, 90]))) if len(known) else 0.0


def shortfall(minutes: float, is_tagged: bool = False) -> str | None:
    """None if that much speech is enough."""
    if minutes >= ENOUGH_MINUTES:
        return None
    if is_tagged:
        return f"Too little audio: {minutes:.1f} minutes. A voice wants 20 minutes, and a new language many hours."
    if minutes >= FEWEST_MINUTES:
        return (
            f"Enough audio for a first try: {minutes:.1f} minutes can bring the timbre closer than cloning does. Pace "
            "and habits of speech want 20 minutes or more."
        )
    return (
        f"Too little audio: {minutes:.1f} minutes. A fine-tune wants 20 minutes or more. Cloning needs 10 seconds and "
        "enrolment a minute."
    )


def _on_rows(survey: Survey) -> Iterator[str]:
    if not survey.validation_clips:
        yield "No clip is held out, so training cannot show overfitting. Add clips, or set validation_share=0.1."
    # Wrong transcripts have advice of their own.
    unasked = [
        row for row in survey.report.get("rejected_rows", ()) if row["reason"] not in (DROPPED, WRONG_TRANSCRIPT)
    ]
    rejected = len(unasked)
    if rejected > 0.05 * (rejected + survey.report.get("kept", 0)):
        first = unasked[0]
        place = f"{first['file']}, line {first['line']}" if first["line"] else first["file"]
        yield f"Rejected rows: {rejected:,}. The first is {place} ({first['reason']}: {first['detail']})."


def _on_transcripts(survey: Survey) -> Iterator[str]:
    set_aside = survey.report.get("rejected_by_reason", {}).get(WRONG_TRANSCRIPT, 0)
    if set_aside:
        yield f"Wrong transcripts: the check set {set_aside:,} aside. Correct them to get those clips back."
    if suspects := survey.suspects:
        yield (
            f"Doubtful transcripts: {len(suspects):,} of the {len(survey.checked):,} in the corpus differ from what "
            f"was heard in over a quarter of their characters. The worst is {suspects[0].id}. Listen, and correct "
            "or drop them."
        )
    if not survey.checked:
        yield "The transcripts were not checked against the audio. check=true has a recogniser listen to every clip."
    if odd := len(survey.odd_rate_rows):
        yield (
            f"Odd speaking rates: {odd:,} of the clips take under half or over twice the usual time for their text, "
            "which often means a wrong transcript or long silence."
        )


def _on_texts(survey: Survey) -> Iterator[str]:
    if survey.is_short.mean() < 0.02:
        yield (
            f"Few or no short phrases: {survey.is_short.mean():.1%} of clips have one or two words. These are where "
            'the model fails most. If it must say "Yes." or "Got it.", record some.'
        )
    if survey.has_digits.mean() < 0.005:
        yield "Hardly any transcript has digits, so this corpus will not teach them. Add some, or spell numbers out."
    if survey.is_capitals.mean() > 0.5:
        yield "Most transcripts are in capitals. The model learns text as written, so write it as it will be asked."


def _on_recordings(survey: Survey) -> Iterator[str]:
    yield from flaws(survey.report)
    mixed = "Mixed recording conditions:"
    rates = sorted(survey.sample_rates)
    if len(rates) > 1 and rates[0] < 22_050:
        yield f"{mixed} the rates run from {rates[0]:,} to {rates[-1]:,} Hz. Clips under 22,050 Hz will sound duller."
    if _spread(survey.speech_db) > 10:
        yield f"{mixed} loudness varies by {_spread(survey.speech_db):.0f} dB. audio.loudness=-23 evens it out."
    if _spread(survey.noise_db) > 20:
        yield f"{mixed} background noise varies by {_spread(survey.noise_db):.0f} dB, and the model will copy it."
    counts = survey.clips_by_speaker
    lone = sum(count for speaker, count in counts.items() if speaker is None or count < FEWEST_CLIPS)
    if lone > len(survey.rows) / 2 and len(survey.rows) == survey.clips:
        yield (
            f"{lone:,} clips have no speaker, or one with under {FEWEST_CLIPS} clips. They train only the default "
            "voice. If they are one person, make the corpus with speaker=NAME."
        )
    if stuck := int((survey.code_use.max(0) > 0.95).sum()):
        yield f"{stuck} of the 32 channels hardly change. The audio may be mostly silence, or the codec the wrong one."


def on_content(survey: Survey) -> list[str]:
    return [*_on_rows(survey), *_on_transcripts(survey), *_on_texts(survey), *_on_recordings(survey)]


def advice(survey: Survey) -> list[str]:
    return [*filter(None, [shortfall(survey.hours * 60, survey.is_tagged)]), *on_content(survey)]
