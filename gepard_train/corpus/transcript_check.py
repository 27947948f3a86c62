"""Finding wrong transcripts: a recogniser listens to the stored codes, and the worst disagreements come first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gepard_train import console
from gepard_train.audio.codecs import Codec
from gepard_train.audio.recogniser import Recogniser
from gepard_train.corpus.clip_list import Listed
from gepard_train.corpus.spoken import language_of
from gepard_train.corpus.store import Corpus
from gepard_train.corpus.survey import Survey
from gepard_train.text.terms import Terms

_BATCH = 8


@dataclass(frozen=True)
class Suspect:
    row: int
    id: str
    text: str
    heard: str
    disagreement: float


def rank_transcripts(
    corpus: Corpus,
    rows: Sequence[int],
    codec: Codec,
    recogniser: Recogniser,
    terms: Mapping[str, str | None],
    language: str | None,
) -> list[Suspect]:
    """`language` is the one that the recogniser listens for. With None, each source's own is assumed."""
    suspects = []
    spoken = {source["name"]: language or language_of(source) or "en" for source in corpus.sources}
    comparers = {name: Terms(terms, own) for name, own in spoken.items()}
    with console.progress("listening", len(rows), "clips") as bar:
        for start in range(0, len(rows), _BATCH):
            batch = rows[start : start + _BATCH]
            for row, heard in zip(
                batch, recogniser.transcribe([codec.decode(corpus.codes(r)) for r in batch]), strict=True
            ):
                text = corpus.value(row, "text")
                disagreement = comparers[corpus.value(row, "source")].disagreement(text, heard)
                suspects.append(Suspect(row, corpus.value(row, "id"), text, heard, disagreement))
            bar.update(len(batch))
    return sorted(suspects, key=lambda suspect: -suspect.disagreement)


def with_check(survey: Survey, ranked: Sequence[Suspect]) -> Survey:
    """What was heard just now takes the place of what `dataset` heard."""
    checked = []
    for one in ranked:
        listed = survey.listed.get(one.row) or Listed(one.id, "", one.text, None, 0.0, one.row)
        checked.append(replace(listed, heard=one.heard, disagreement=one.disagreement))
    return replace(survey, checked=checked)
