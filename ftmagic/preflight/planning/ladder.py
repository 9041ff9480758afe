"""Which models `model: auto` tries, what each should cost, and which decoder fits a device."""

import math
from collections.abc import Iterator

from ftmagic.preflight.planning.decide import memory_limit, total_steps
from ftmagic.preflight.planning.encoders import steps_of
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.values import seconds_in
from ftmagic.records.data import Data
from ftmagic.records.facts import Device
from ftmagic.records.ladder import ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER, ModelName, Rung

_LARGER_EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
_FOR_ENGLISH, _FOR_ANY_LANGUAGE = "answerdotai/ModernBERT-base", "FacebookAI/xlm-roberta-base"

# Each with the free GiB of a GPU that it takes to train in 4 bits. The last is for a CPU.
_DECODERS = (
    ("Qwen/Qwen3-8B", 30),
    ("Qwen/Qwen3-4B-Instruct-2507", 13),
    ("Qwen/Qwen3-1.7B", 6),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", 0),
)
_VISION_DECODERS = (("Qwen/Qwen3-VL-2B-Instruct", 13), ("HuggingFaceTB/SmolVLM-256M-Instruct", 0))

_LEAST_BUDGET, _MOST_BUDGET, _BUDGET_A_ROW = 240, 1800, 0.1
# Operations a second, as measured on one core. A GPU's is a guess at a T4's.
_OF_A_CORE, _BF16_GAIN, _OF_A_GPU = 7e10, 2, 1e13
_LOADING_SECONDS, _FITTING_A_ROW, _LEAST_STEP_ON_GPU = 3, 0.003, 0.03
# The optimizer takes as long for a step as this many tokens do. A template adds some to a row.
_TOKENS_A_STEP, _OF_A_TEMPLATE = 100, 35


def decoders_for(recipe: Recipe, device: Device, *, has_images: bool) -> list[str]:
    """The decoders that fit, largest first."""
    free = memory_limit(recipe, device) / 2**30 if device.kind == "cuda" else 0
    # Unquantized weights, a reference and sampling each take more.
    is_lean = recipe.lora != "none" and recipe.quantization in ("auto", "4bit")
    free /= (1 if is_lean else 6 if recipe.lora == "none" else 2) * (1 + method_of(recipe).samples)
    return [name for name, due in (_VISION_DECODERS if has_images else _DECODERS) if due <= free]


def usual_rungs(
    recipe: Recipe, device: Device, languages: tuple[bool, bool], columns: int
) -> list[Rung]:
    """Cheapest first. `languages` says whether the rows may be English, and may be other."""
    decoder = decoders_for(recipe, device, has_images=False)[0]
    named = [*_classifiers(*languages, columns), (decoder, None)]
    return [Rung(number=n, model=name, needs_lead=it) for n, (name, it) in enumerate(named, 1)]


def extracting_rungs(recipe: Recipe, device: Device, languages: tuple[bool, bool]) -> list[Rung]:
    """For records. Only a tuned model tags tokens."""
    is_english, is_other = languages
    names = [ENGLISH_EMBEDDER] * is_english + [MULTILINGUAL_EMBEDDER] * is_other
    names.append(_FOR_ENGLISH if is_english else _FOR_ANY_LANGUAGE)
    names.append(decoders_for(recipe, device, has_images=False)[0])
    return [Rung(number=number, model=name) for number, name in enumerate(names, 1)]


def _classifiers(
    is_english: bool, is_other: bool, columns: int
) -> Iterator[tuple[str, tuple[str, str] | None]]:
    """Each name, with the lead that it needs."""
    small = [ENGLISH_EMBEDDER] * is_english + [MULTILINGUAL_EMBEDDER] * is_other
    frozen, is_pair = [f"frozen:{each}" for each in small], columns == 2
    apart = f"frozen-pair:{small[0]}", frozen[0]
    yield "tfidf", None
    if columns > 1:
        yield "similarity", None
    yield from ((name, None) for name in frozen)
    if is_pair:
        yield apart[0], None
    for each in small + [_LARGER_EMBEDDER] * is_english:
        is_in_doubt = each == MULTILINGUAL_EMBEDDER and is_english
        if each == _LARGER_EMBEDDER:
            yield f"frozen:{each}", apart[::-1] if is_pair else None
            if is_pair:
                yield f"frozen-pair:{each}", apart
        if is_pair and not is_in_doubt:
            yield f"pair:{each}", apart
        yield each, (frozen[1], frozen[0]) if is_in_doubt else None
    yield _FOR_ENGLISH if is_english else _FOR_ANY_LANGUAGE, None


def budget_seconds(recipe: Recipe, device: Device, data: Data) -> float:
    """A list that the user wrote has no limit unless they set one."""
    if recipe.budget != "auto" or isinstance(recipe.model, tuple):
        return seconds_in(recipe.budget) or math.inf
    by_rows = min(max(_BUDGET_A_ROW * data.rows, _LEAST_BUDGET), _MOST_BUDGET)
    return by_rows if device.kind == "cpu" else _MOST_BUDGET


def seconds_a_token(rung: Rung, device: Device, cores: int) -> float:
    """Of a forward pass, from its operations alone."""
    of_the_cpu = _OF_A_CORE * cores**0.7 * _BF16_GAIN**device.bf16_instructions
    return float(2 * rung.parameters / (of_the_cpu if device.kind == "cpu" else _OF_A_GPU))


def expected_seconds(rung: Rung, recipe: Recipe, device: Device, data: Data, cores: int) -> float:
    """It may be off by half. Downloads are not counted."""
    name, is_cpu = ModelName.of(rung.model), device.kind == "cpu"
    a_token, fitting = seconds_a_token(rung, device, cores), _FITTING_A_ROW * min(data.rows, 10_000)
    if name.is_linear:
        return 1 + fitting + data.tokens / 1e5
    frozen = _LOADING_SECONDS + fitting + 1.2 * a_token * data.tokens
    if name.is_frozen:
        return frozen
    rows, _, steps = steps_of(recipe, data)
    length = data.tokens / max(data.rows, 1)
    if rung.is_decoder:
        rows, steps = method_of(recipe).rows_per_step, total_steps(recipe, data)
        length += _OF_A_TEMPLATE
    a_step = 3.5 * a_token * (rows * length + _TOKENS_A_STEP)
    return frozen + steps * (a_step if is_cpu else max(a_step, _LEAST_STEP_ON_GPU))
