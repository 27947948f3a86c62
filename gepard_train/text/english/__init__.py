"""Written English as it is said. Each module holds the rules for one kind of text."""

from gepard_train.text.english import abbreviations, addresses, amounts, calendar, codes, plain_numbers

# The order matters: a rule takes its digits away from all later ones, so the most specific come first.
_RULES = (
    *codes.EARLY_RULES,
    *calendar.RULES,
    *addresses.RULES,
    *amounts.RULES,
    *codes.RULES,
    *plain_numbers.RULES,
    *abbreviations.RULES,
)


def spoken_english(text: str) -> str:
    for rule in _RULES:
        text = rule(text)
    return text
