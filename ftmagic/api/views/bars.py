"""Small charts that are still charts as plain text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_GLYPHS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Bar:
    share: float
    label: str = ""
    marked: bool = False

    @property
    def glyph(self) -> str:
        return _GLYPHS[math.ceil(self.share * len(_GLYPHS)) - 1] if self.share else "·"


def shares(values: Sequence[float]) -> list[float]:
    finite = [value if math.isfinite(value) else 0 for value in values]
    top = max(finite, default=0)
    return [max(value, 0) / top if top > 0 else 0 for value in finite]
