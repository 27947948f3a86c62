"""English words that sound alike. A recogniser has to guess their spelling, so a reward must not punish the guess."""

import re

from gepard_train.prompt import primary_language

# Model-written. Each group sounds the same in General American.
_GROUPS = """
ad add|air heir|aisle isle i'll|allowed aloud|ate eight|bare bear|be bee|berry bury|blew blue|board bored|brake break
by buy bye|ceiling sealing|cell sell|cent scent sent|cereal serial|check cheque|chews choose|cite sight site
coarse course|days daze|dear deer|dew do due|die dye|eye i aye|fair fare|feat feet|find fined|flew flu|flour flower
for four fore|forth fourth|gait gate|grate great|groan grown|guessed guest|hair hare|hall haul|heal heel he'll|hear here
heard herd|hi high|higher hire|him hymn|hole whole|hour our|in inn|its it's|knew new|knight night|knot not|know no
knows nose|made maid|mail male|main mane|meat meet|missed mist|morning mourning|none nun|oar or ore|oh owe|one won
pail pale|pain pane|pair pear|passed past|pause paws|peace piece|peak peek|plain plane|pleas please|principal principle
queue cue|rain reign rein|right write rite|ring wring|road rode rowed|role roll|rose rows|sail sale|scene seen|sea see
seam seem|sew so|sole soul|some sum|son sun|stair stare|stake steak|steal steel|suite sweet|tail tale|tea tee
their there they're|threw through|tide tied|to too two|toe tow|vain vein|waist waste|wait weight|ware wear where
way weigh|weak week|weather whether|which witch|whine wine|who's whose|wood would|you ewe|your you're
"""
_SOUND_OF = {word: number for number, group in enumerate(re.split(r"[|\n]", _GROUPS)) for word in group.split()}
_WORD = re.compile(r"[A-Za-z]+(?:['’][A-Za-z]+)?")


def _sound(word: str) -> int | None:
    return _SOUND_OF.get(word.lower().replace("’", "'"))


def spelt_as_in(text: str, heard: str, language: str = "en") -> str:
    """`heard`, with each word that only sounds like one of `text` spelt as it is there."""
    if primary_language(language) != "en":
        return heard
    written = _WORD.findall(text)
    known = {word.lower() for word in written}
    spellings = {_sound(word): word for word in written if _sound(word) is not None}
    return _WORD.sub(
        lambda word: word[0] if word[0].lower() in known else spellings.get(_sound(word[0]), word[0]), heard
    )
