"""The measure of a user's terms: whether each one is heard."""

from gepard_train.evaluation.cases import case_of
from gepard_train.scoring.measures import Fraction, Measure
from gepard_train.scoring.scores import Scored
from gepard_train.text.spoken_words import words


def _missed(one: Scored) -> Fraction:
    terms = case_of(one.sample).terms
    if not terms:
        return None
    heard = words(one.score.heard, one.language)
    # Any run of whole words: where a recogniser puts the spaces in a strange name is its own affair.
    runs = {"".join(heard[start:end]) for end in range(len(heard) + 1) for start in range(end)}
    return sum("".join(words(term, one.language)) not in runs for term in terms), len(terms)


MISSED_TERMS = Measure("terms missed", "share", _missed, -1, 0.01)
