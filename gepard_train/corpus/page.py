"""The `inspect` page: one file, with its charts and audio inside."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gepard_train.audio.codecs import Codec
from gepard_train.audio.writing import mp3_bytes
from gepard_train.corpus.advice import advice
from gepard_train.corpus.store import Corpus
from gepard_train.corpus.survey import Survey
from gepard_train.fsq import FRAME_RATE
from gepard_train.pages import charts, render
from gepard_train.text.wer import marked_words

SHOWN_SUSPECTS, _SHOWN_SPEAKERS, _SHOWN_REJECTED, _SHOWN_ODD = 25, 12, 20, 25
# Even where no transcript is doubtful, the worst few show how well the recogniser did.
_FEWEST_SUSPECTS = 3


def survey_charts(survey: Survey) -> list[charts.Chart]:
    drawn = [
        charts.histogram("Duration", "seconds", survey.seconds),
        charts.histogram("Speaking rate", "characters a second", survey.characters_per_second),
        charts.histogram("Text length", "characters", survey.characters),
        charts.heat_map("Code use (darker is commoner)", "channel", "level", survey.code_use),
    ]
    for title, levels in (("Loudness", survey.speech_db), ("Background noise", survey.noise_db)):
        if np.isfinite(levels).any():
            drawn.append(charts.histogram(title, "dBFS", levels[np.isfinite(levels)]))
    return drawn


def sample_rows(survey: Survey, count: int) -> list[int]:
    return sorted(np.random.default_rng(0).permutation(survey.rows)[:count].tolist())


def _player(corpus: Corpus, survey: Survey, row: int, codec: Codec | None) -> dict[str, Any]:
    url = render.data_url("audio/mpeg", mp3_bytes(codec.decode(corpus.codes(row)))) if codec else None
    cells = {column: corpus.value(row, column) for column in ("id", "text", "speaker")}
    place = survey.listed[row].place if row in survey.listed else cells["id"]
    return cells | {"seconds": corpus.index["frames"][row] / FRAME_RATE, "url": url, "place": place}


def _suspects(corpus: Corpus, survey: Survey, codec: Codec | None) -> Iterator[dict[str, Any]]:
    unconfirmed = [one for one in survey.checked if one.disagreement and not one.is_proofread]
    for one in unconfirmed[: min(max(len(survey.suspects), _FEWEST_SUSPECTS), SHOWN_SUSPECTS)]:
        assert one.row is not None
        player = _player(corpus, survey, one.row, codec)
        words = marked_words(player["text"], one.heard or "", corpus.value(one.row, "language") or "en")
        yield player | {"words": words, "disagreement": one.disagreement}


def page(name: str, corpus: Corpus, survey: Survey, codec: Codec | None, players: int) -> str:
    speakers = sorted(survey.seconds_by_speaker.items(), key=lambda item: -item[1])
    return render.html(
        "corpus.html",
        name=name,
        codec_id=corpus.codec_id,
        survey=survey,
        charts=survey_charts(survey),
        speakers=speakers[:_SHOWN_SPEAKERS],
        clips=[_player(corpus, survey, row, codec) for row in sample_rows(survey, players)],
        odd=[_player(corpus, survey, row, codec) for row in survey.odd_rate_rows[:_SHOWN_ODD]],
        suspects=list(_suspects(corpus, survey, codec)),
        rejected=survey.report.get("rejected_rows", [])[:_SHOWN_REJECTED],
        advice=advice(survey),
    )
