"""Whether a script trains on more than text, which its collator and its rows tell."""

import ast
import re
from collections.abc import Iterator, Sequence

from ftmagic.importers.draft import lacking
from ftmagic.importers.python.values import Call, Function, is_call, name_of
from ftmagic.importers.source_keys import Entry

_OF_AUDIO = re.compile(r"(input_)?audios?|input_features|sampling_rate", re.IGNORECASE)
_OF_VISION = ("UnslothVisionDataCollator", "DataCollatorForVisionLanguageModeling")
_SEEING = ("Vision", "ImageText", "VL")


def takes_images(trainer: Call, collator: Entry | None, calls: Sequence[Call]) -> bool:
    """Audio is refused. Without a collator of its own, a script cannot train on any."""
    own = collator.value if collator else None
    in_collator = set(_words(own.node)) if isinstance(own, Function) else set()
    parts = {kind for step in trainer.before for kind in _kinds_of_parts(step.node)}
    has_audio = any(map(_OF_AUDIO.fullmatch, in_collator | parts))
    if collator and (has_audio or any(is_call(each, "Audio") for each in calls)):
        raise lacking(f"training on audio (`data_collator={collator.code}`)")
    loaders = (name_of(each.owner) for each in calls if each.name == "from_pretrained")
    sees = any(kind in name for name in loaders for kind in _SEEING)
    return is_call(own, *_OF_VISION) or "images" in in_collator or (sees and "image" in parts)


def _words(node: ast.AST) -> Iterator[str]:
    for each in ast.walk(node):
        if isinstance(each, ast.keyword | ast.Constant):
            yield str(each.arg if isinstance(each, ast.keyword) else each.value)


def _kinds_of_parts(node: ast.AST) -> Iterator[str]:
    """Each `"type"` in a dict that is written out."""
    for each in (each for each in ast.walk(node) if isinstance(each, ast.Dict)):
        for key, value in zip(each.keys, each.values, strict=True):
            if getattr(key, "value", None) == "type" and isinstance(value, ast.Constant):
                yield str(value.value)
