"""The fastest way to compute a step that fits in memory, and what would fit where none does."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from ftmagic.engine.schedule import MicroBatcher
from ftmagic.messages import size
from ftmagic.preflight.planning.cards import CARDS
from ftmagic.preflight.planning.memory import Footprint, MicroBatch
from ftmagic.recipe.derived import checkpointing_of, method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.schema import Lora
from ftmagic.recipe.trainer_keys import MICRO_BATCH_FIELD
from ftmagic.records.costs import StepShape, Technique
from ftmagic.records.data import Data
from ftmagic.records.facts import Device

# Tokens in a micro-batch: above the first a device gains nothing, and below the second it is
# idle enough that recomputing costs less. Only the CPU's are measured.
_BUDGETS = {"cpu": (1024, 128), "mps": (2048, 512), "cuda": (16_384, 1024)}

_SHORTEST_USEFUL = 64


@dataclass(frozen=True)
class Fit:
    batcher: MicroBatcher
    batch: MicroBatch
    checkpointed: list[int]
    offload: bool
    by_component: dict[str, int]

    @property
    def bytes(self) -> int:
        return sum(self.by_component.values())


def fastest_fit(recipe: Recipe, footprint: Footprint, data: Data, room: float) -> Fit:
    """The fastest plan that fits, or where none fits, the leanest."""
    tried = []
    for fit in _fastest_first(recipe, footprint, data):
        if fit.bytes <= room:
            return fit
        tried.append(fit)
    return min(tried, key=lambda fit: fit.bytes)


def computed_share(fit: Fit, updates: Sequence[StepShape]) -> float:
    """Tokens computed for each that the rows hold: above 1 with padding, below with a prefix."""

    def of(update: StepShape) -> float:
        held = sum(first + second for _, first, second in update.pairs) or sum(update.lengths)
        groups = fit.batcher.split(update)
        return sum(fit.batcher.tokens(update, group) for group in groups) / max(held, 1)

    return fmean(map(of, updates))


def stored_steps(recipe: Recipe, data: Data) -> list[StepShape]:
    """The shapes of heavy steps, or where none were sampled, the worst that there could be."""
    lengths = [min(data.longest, data.max_length)] * max(
        min(method_of(recipe).rows_per_step, data.rows), 1
    )
    return data.heavy_updates or [StepShape(lengths=lengths, trained=lengths)]


def step_shapes(recipe: Recipe, data: Data, techniques: Collection[Technique]) -> list[StepShape]:
    """The heavy steps as they are computed."""
    method = method_of(recipe)
    return [method.as_computed(each, techniques) for each in stored_steps(recipe, data)]


def _fastest_first(recipe: Recipe, footprint: Footprint, data: Data) -> Iterator[Fit]:
    """Smaller micro-batches while the device stays busy, then recomputing, then offloading."""
    splits = list(_batchings(recipe, footprint, data))
    busy = [split for split in splits if split[0].most_tokens >= _BUDGETS[footprint.device][1]]
    busy = busy or splits[:1]
    ways = list(_ways_to_checkpoint(recipe, footprint))
    for (batcher, batch), (layers, offload) in (
        *((split, ways[0]) for split in busy),
        *((busy[-1], way) for way in ways[1:]),
        *((split, ways[-1]) for split in splits[len(busy) :]),
    ):
        yield Fit(batcher, batch, layers, offload, footprint.by_component(batch, layers, offload))


def _batchings(
    recipe: Recipe, footprint: Footprint, data: Data
) -> Iterator[tuple[MicroBatcher, MicroBatch]]:
    updates = step_shapes(recipe, data, footprint.techniques)
    packs = "packing" in footprint.techniques
    rows = -(-max(len(u.lengths) for u in updates) // footprint.processes)
    longest, budget = max(max(u.lengths) for u in updates), _BUDGETS[footprint.device][0]
    asked = recipe.trainer.get(MICRO_BATCH_FIELD)
    if is_asked := (isinstance(asked, int) and asked > 0):
        rows = min(rows, int(str(asked)))
        budget = rows * longest
    is_sorted = footprint.model.is_recurrent and recipe.fast_path != "off" and not is_asked
    # Past this, a row's padding costs about as much as a micro-batch of its own would.
    padding = _BUDGETS[footprint.device][1] // 4 if is_sorted else None
    while True:
        batcher = MicroBatcher(max(budget, longest), rows, packs, padding)
        index, group = batcher.heaviest(updates)
        update, prefix = updates[index], updates[index].start_of(group[0])[1] * (len(group) > 1)
        labelled = sum(update.trained[position] for position in group)
        sequences, reach = len(group), max(update.lengths[position] for position in group)
        if pairs := [update.pairs[position] for position in group if update.pairs]:
            sequences, reach = 2 * len(pairs), max(map(max, pairs))
        batch = MicroBatch(batcher.tokens(update, group), sequences, reach, labelled, prefix)
        # No more than the heaviest that was found, so that no step of the run is heavier.
        yield batcher if is_asked else replace(batcher, most_tokens=batch.tokens), batch
        if is_asked or batch.tokens <= longest:
            return
        budget = batch.tokens * 3 // 4


def _ways_to_checkpoint(recipe: Recipe, footprint: Footprint) -> Iterator[tuple[list[int], bool]]:
    (asked, offload), every = checkpointing_of(recipe), list(range(footprint.model.layers))
    offload = offload and footprint.device == "cuda"
    if isinstance(asked, tuple):
        yield [layer for layer in every if layer in asked], offload
    elif asked != "auto":
        yield every if asked == "on" else [], offload
    elif not footprint.model.supports_checkpointing:
        yield [], False
    else:
        # The first layers, since by their turn in the backward pass the others have let go.
        yield from ((every[:count], False) for count in range(len(every) + 1))
        if footprint.device == "cuda":
            yield every, True


def what_would_fit(
    recipe: Recipe, footprint: Footprint, data: Data, limit: int, device: Device, usable: float
) -> list[str]:
    """Changes that would fit.

    Each is enough alone. Those that leave the experiment as it is come first.
    """
    needed = fastest_fit(recipe, footprint, data, 0).bytes / usable
    fields = {name: value for name, value in recipe.trainer.items() if name != MICRO_BATCH_FIELD}
    free_hand = recipe.model_copy(update={"checkpointing": "auto", "trainer": fields})

    def fits(footprint: Footprint = footprint, data: Data = data) -> bool:
        return fastest_fit(free_hand, footprint, data, 0).bytes <= usable * limit

    def remedies() -> Iterator[str]:
        if needed <= device.free_bytes:
            yield f"a `memory_limit` above {size(needed)}"
        if fits():
            pinned = ["`checkpointing: auto`"] if recipe.checkpointing != "auto" else []
            if fields != recipe.trainer:
                pinned.append(f"no `{MICRO_BATCH_FIELD}`")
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
    """The footprint with LoRA at the usual rank, on layers that have about as many inputs as
    outputs."""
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
