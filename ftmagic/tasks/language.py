"""Whether prompts are in English, which decides the embedders that can read them."""

import re
from collections.abc import Sequence

from ftmagic.data.examples import some_of
from ftmagic.serving.predictor import Example
from ftmagic.serving.prompts import text_of

_ENGLISH = re.compile(
    r"the|and|of|to|my|i|you|it|is|are|was|for|this|that|with|have|has|what|how|not|can|be|on|at"
)
# The commonest words of other languages that are mostly written in ASCII.
_OTHER = re.compile(
    r"der|das|und|ich|nicht|ist|ein|eine|mein|meine|le|les|je|pas|est|une|pour|el|los|que|por|para"
    r"|una|mi|il|che|non|della|uma|meu|het|een|niet|ik|och|jag|nie|yang|dan|saya|tidak|bir|ve"
)
_ROWS_READ, _CHARACTERS_READ = 2000, 1000


def languages_of(examples: Sequence[Example]) -> tuple[bool, bool]:
    """Whether the prompts may be in English, and whether they may be in another language.

    Both hold for a mixed table, and for names and codes that show no language.
    """
    text = " ".join(text_of(each)[:_CHARACTERS_READ] for each in some_of(examples, _ROWS_READ))
    words = re.findall(r"[^\W\d_]+", text.casefold()) or [""]
    english = sum(bool(_ENGLISH.fullmatch(word)) for word in words) / len(words)
    other = sum(bool(_OTHER.fullmatch(it)) or not it.isascii() for it in words) / len(words)
    return english >= other or other < 0.03, other >= 0.03 or english < 0.08
