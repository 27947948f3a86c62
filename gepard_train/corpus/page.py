"""The `inspect` page: one file, with its charts and audio inside."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gepard_train.audio.codecs import Codec
from gepard_train.audio.writing import mp3_bytes
from gepard_train.corpus.advice import advice
from gepard_train.corpus.clip_list import Listed, read_clip_list
from gepard_train.corpus.edits import DROPPED, edits_file
from gepard_train.corpus.proofreading import place_of_text, recorded_audio
from gepard_train.corpus.store import Corpus
from gepard_train.corpus.survey import Survey
from gepard_train.errors import GepardError
from gepard_train.fsq import FRAME_RATE
from gepard_train.pages import charts, render
from gepard_train.text.wer import marked_words

SHOWN_SUSPECTS, _SHOWN_SPEAKERS, _SHOWN_ODD = 25, 12, 25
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


def _url(samples: np.ndarray | None) -> str | None:
    return None if samples is None else render.data_url("audio/mpeg", mp3_bytes(samples))


def _player(corpus: Corpus, survey: Survey, row: int, codec: Codec | None) -> dict[str, Any]:
    url = _url(codec.decode(corpus.codes(row)) if codec else None)
    cells = {column: corpus.value(row, column) for column in ("id", "text", "speaker")}
    place = place_of_text(corpus, survey.listed[row]) if row in survey.listed else cells["id"]
    return cells | {"seconds": corpus.index["frames"][row] / FRAME_RATE, "url": url, "place": place}


def _suspects(corpus: Corpus, survey: Survey, codec: Codec | None) -> Iterator[dict[str, Any]]:
    unconfirmed = [one for one in survey.checked if one.disagreement and not one.is_proofread]
    for one in unconfirmed[: min(max(len(survey.suspects), _FEWEST_SUSPECTS), SHOWN_SUSPECTS)]:
        assert one.row is not None
        player = _player(corpus, survey, one.row, codec)
        words = marked_words(player["text"], one.heard or "", corpus.value(one.row, "language") or "en")
        yield player | {"words": words, "disagreement": one.disagreement}


def _set_aside(corpus: Corpus, one: Listed) -> dict[str, Any]:
    """It has no codes in the corpus, so its recording is played."""
    try:
        url = _url(recorded_audio(corpus, one))
    except GepardError:
        url = None
    row = vars(one) | {"url": url, "place": place_of_text(corpus, one)}
    language = next((source["language"] for source in corpus.sources if source["name"] == one.source), None)
    return row | ({"words": marked_words(one.text, one.heard, language or "en")} if one.heard else {})


def left_out(report: dict[str, Any], listed: Iterable[Listed]) -> list[dict[str, Any]]:
    """The rejected rows that proofreading cannot bring back, and the files that gave no row."""
    mendable = {(one.id, one.reason) for one in listed if one.reason}
    rows = [row for row in report.get("rejected_rows", ()) if (row["id"], row["reason"]) not in mendable]
    unused = [
        {"file": one["file"], "line": None, "reason": "not used", "detail": one["reason"]}
        for one in report.get("unused_files", ())
    ]
    return rows + unused


def page(name: str, corpus: Corpus, survey: Survey, codec: Codec | None, players: int, build: str) -> str:
    """`build` marks the page, so that a later build can tell that it is out of date."""
    speakers = sorted(survey.seconds_by_speaker.items(), key=lambda item: -item[1])
    listed = read_clip_list(corpus)
    set_aside = [one for one in listed if one.reason not in (None, DROPPED)]
    return render.html(
        "corpus.html",
        name=name,
        build=build,
        codec_id=corpus.codec_id,
        edits=edits_file(corpus.folder).name,
        survey=survey,
        charts=survey_charts(survey),
        speakers=speakers[:_SHOWN_SPEAKERS],
        clips=[_player(corpus, survey, row, codec) for row in sample_rows(survey, players)],
        odd=[_player(corpus, survey, row, codec) for row in survey.odd_rate_rows[:_SHOWN_ODD]],
        suspects=list(_suspects(corpus, survey, codec)),
        set_aside=[_set_aside(corpus, one) for one in set_aside[:SHOWN_SUSPECTS]],
        set_aside_count=len(set_aside),
        left_out=left_out(survey.report, listed),
        advice=advice(survey),
    )
