"""The commands' messages speak to a shell. Here they name the studio's controls, and only keys that it takes."""

import re

from gepard_train.pipeline import composing
from gepard_train.pipeline.recipes import Recipe
from gepard_train.pipeline.registry import find_stage

# The studio chooses these itself, so a message keeps their values and loses their names.
_CHOSEN = ("out", "source", "path", "checkpoint", "corpus", "text", "reference")
_ANOTHER_RUN = re.compile(r"holds another run|has finished training|holds a finished model")
_FOR_ANOTHER_RUN = (
    ("choose another out=", 'press "Start again"'),
    ("Choose another out=", 'Press "Start again"'),
    (r"\Z", " Starting again keeps the present run."),
)
_PHRASES = (
    (r" \(in a recipe,[^)]*\)| In a recipe, put corpus\. before these\.", ""),
    (r",? or choose another out=", ""),
    (r"(add|make the corpus with) speaker=NAME", 'tick "It is all one person"'),
    (r"give (the|this) command again", "try again"),
    (r"Give (the|this) command again", "Try again"),
    (r"\bas source=(?=[\s.,])", "under Folder"),
    (r"\bsource=(?= )", "the Folder field"),
    (r"Run `eval [^`]*`\.", ""),
    (rf"(?<![\w./=-])([\w-]+\.)*({'|'.join(_CHOSEN)})=(?![.,]?(\s|$))", ""),
)
# What is in quotes is the user's own text.
_WORD = re.compile(r"(?<!\w)'.*?'(?!\w)|(?<![\w./=-])(?P<key>[a-z][a-z_]*(?:\.[a-z_]+)*)(?![\w/-])(?P<equals>=?)")
_CLAUSE_END = re.compile(r"(?<=[.;]) ")


def _as_typed(key: str, recipe: Recipe | None, stage: str | None) -> str | None:
    """The key as Advanced takes it. It belongs to `stage` if that has it, and else to the first stage that does."""
    if recipe is None or key.rpartition(".")[2] in _CHOSEN:
        return None
    for name in sorted(recipe.stages, key=lambda name: (not key.startswith(f"{name}."), name != stage)):
        kind = find_stage(str(recipe.stages[name]["command"]), in_recipe=True).config_class
        own = key.removeprefix(f"{name}.")
        if composing.find(kind, own) or composing.find(kind, f"{own}.enabled"):
            return f"{name}.{own}"
    return key if key in recipe.inputs else None


def reworded(message: str, recipe: Recipe | None = None, stage: str | None = None) -> str:
    """Without a recipe no key can be set. Advice that needs such a key is left out."""
    for pattern, replacement in (*(_FOR_ANOTHER_RUN if _ANOTHER_RUN.search(message) else ()), *_PHRASES):
        message = re.sub(pattern, replacement, message)
    offered: list[str] = []
    refused: list[str] = []

    def key(found: re.Match[str]) -> str:
        # A plain word is a key only with its equals sign.
        if not found["key"] or not (found["equals"] or re.search("[._]", found["key"])):
            return found[0]
        if typed := _as_typed(found["key"], recipe, stage):
            offered.append(typed)
            return typed + found["equals"]
        refused.extend(found["equals"])
        return found["key"] + " " * len(found["equals"])

    clauses: list[str] = []
    for clause in _CLAUSE_END.split(message.strip()):
        refused.clear()
        clause = _WORD.sub(key, clause)
        if not (refused and clauses):  # The first says what is wrong.
            clauses.append(clause)
    text = " ".join(clauses).rstrip(";")
    return f"{text.rstrip('.')}. Keys go under Advanced." if any(one in text for one in offered) else text
