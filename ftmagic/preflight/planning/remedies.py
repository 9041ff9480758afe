"""What would fit, where the recipe as it stands does not. Each is planned, and none is guessed."""

from collections.abc import Iterator
from dataclasses import replace

from ftmagic.messages import size
from ftmagic.preflight.planning.cards import CARDS
from ftmagic.preflight.planning.fit import fastest_fit, stored_steps
from ftmagic.preflight.planning.footprint import Footprint
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.schema import Lora
from ftmagic.recipe.trainer_keys import MICRO_BATCH_FIELD
from ftmagic.records.costs import StepShape
from ftmagic.records.data import Data
from ftmagic.records.facts import Device

_SHORTEST_USEFUL = 64


def what_would_fit(
    recipe: Recipe, footprint: Footprint, data: Data, limit: int, device: Device, usable: float
) -> list[str]:
    """Each is enough alone. Those that leave the experiment as it is come first."""
    needed = fastest_fit(recipe, footprint, data, 0).bytes / usable
    fields = {name: value for name, value in recipe.trainer.items() if name != MICRO_BATCH_FIELD}
    free_hand = recipe.model_copy(update={"checkpointing": "auto", "trainer": fields})

    def fits(footprint: Footprint = footprint, data: Data = data) -> bool:
        return fastest_fit(free_hand, footprint, data, 0).bytes <= usable * limit

    def remedies() -> Iterator[str]:
        if needed <= device.free_bytes:
            yield f"a `memory_limit` above {size(needed)}"
        if fits():
            pinned = ["`checkpointing: auto`"] * (recipe.checkpointing != "auto")
            pinned += [f"no `{MICRO_BATCH_FIELD}`"] * (fields != recipe.trainer)
            yield " with ".join(pinned)
            return
        if footprint.model.is_tuned_whole:
            if fits(_with_lora(footprint)):
                yield "QLoRA (remove `lora: none`)"
        elif footprint.quantization != "4bit" and fits(replace(footprint, quantization="4bit")):
            yield "`quantization: 4bit`"
        if (share := footprint.beside.get("vLLM")) and fits(
            replace(footprint, beside=footprint.beside | {"vLLM": share // 2})
        ):
            yield "half the `vllm_gpu_memory_utilization`"
        lengths = (2**power for power in range(20, 0, -1) if 2**power >= _SHORTEST_USEFUL)
        shorter = (length for length in lengths if length < min(data.longest, data.max_length))
        if length := next((n for n in shorter if fits(data=_cut(recipe, data, n))), None):
            yield f"`max_length: {length}`"
        if needed > device.free_bytes and device.kind == "cuda":
            cards = sorted(CARDS.values(), key=lambda card: card.free_bytes)
            if card := next((card for card in cards if card.free_bytes >= needed), None):
                yield f"a larger GPU, such as the {card.name}"

    return list(remedies())


def _with_lora(footprint: Footprint) -> Footprint:
    """At the usual rank, on layers that have about as many inputs as outputs."""
    model = footprint.model
    adapters = 2 * Lora().r * model.layer_width * model.layers
    changes = {"is_tuned_whole": False, "adapter_parameters": adapters, "layer_costs": []}
    return replace(footprint, model=model.model_copy(update=changes), quantization="4bit")


def _cut(recipe: Recipe, data: Data, length: int) -> Data:
    def cut(counts: list[int]) -> list[int]:
        return [min(count, length) for count in counts]

    updates = [
        StepShape(
            lengths=cut(u.lengths),
            trained=cut(u.trained),
            pairs=[(0, min(first, length), min(second, length)) for _, first, second in u.pairs],
        )
        for u in stored_steps(recipe, data)
    ]
    return data.model_copy(update={"max_length": length, "heavy_updates": updates})
