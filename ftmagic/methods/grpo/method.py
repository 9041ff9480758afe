"""GRPO's rows, defaults, memory and figures."""

from collections.abc import Collection, Iterator, Mapping

from pydantic import JsonValue

from ftmagic.messages import Finding, counted, listing, mistake
from ftmagic.methods.reference import ReferenceMethod
from ftmagic.methods.rows import Rows
from ftmagic.records.costs import StepShape, Technique
from ftmagic.records.data import Data
from ftmagic.records.events import Figure, Setting
from ftmagic.records.facts import Device, Facts, Sampled
from ftmagic.records.model import Model

# Sampling holds a token's logits, their scaled copy, the odds and the noise, all in fp32.
_LOGIT_BYTES = 16
_BY_THE_HEAD: tuple[Technique, ...] = ("labelled_head", "packing")
_OF_ALL_LOGITS = ("entropy_coef", "use_adaptive_entropy", "cast_lm_head_to_fp32")
# With these, TRL takes each log-probability among the tokens that vLLM could have drawn.
_NARROWING = ("top_p", "top_k", "min_p", "generation_kwargs")


class Grpo(ReferenceMethod):
    name = "grpo"
    title = "GRPO"
    learns_from = "reward functions"
    rows = Rows("prompts", {"a prompt": ("prompt",), "a conversation": ("messages",)})
    defaults = {
        "num_generations": 4,
        "num_generations_eval": 1,
        "max_completion_length": 256,
        "beta": 0.0,
        "use_vllm": False,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": 0.3,
    }
    own_keys = ("rewards",)
    row_noun = "prompt"
    score = judged_by = metric = "reward"  # its loss hovers around 0 whatever happens
    samples = True

    def config_fields(self) -> dict[str, JsonValue]:
        sizes = ("per_device_train_batch_size", "per_device_eval_batch_size")
        stated = {name: self.option(name) for name in self.defaults}
        return stated | dict.fromkeys(sizes, self.batch_size)

    def mistakes(self) -> Iterator[Finding]:
        if not self.rewards:
            fix = "Define `def score(completions, **columns)`, and add `rewards: [$score]`."
            yield mistake("rewards", "GRPO learns from rewards, and there are none.", fix)
        group, batch = self.option("num_generations"), self.batch_size
        for name, least in (("num_generations", 2), ("max_completion_length", 1)):
            if type(value := self.option(name)) is not int or value < least:
                why = "Completions are compared with others of their prompt." * (least > 1)
                message = f"`trainer.{name}` must be a whole number from {least}."
                yield mistake(f"trainer.{name}", message, why)
                return
        if batch % group:
            yield mistake(
                "batch_size",
                f"`batch_size` counts completions, which come in groups of {group} for each "
                f"prompt, and {batch} makes no whole number of groups.",
                f"Set `batch_size: {-(-batch // group) * group}`, or change `num_generations` "
                "under `trainer`.",
            )
        weights = self.option("reward_weights")
        if isinstance(weights, list) and len(weights) != self.rewards:
            counts = f"{counted(len(weights), 'weight')} for {counted(self.rewards, 'reward')}"
            yield mistake("trainer.reward_weights", f"There are {counts}.", "Give one for each.")

    @property
    def rows_per_step(self) -> int:
        """A row is a prompt, and gives a group of completions."""
        group = self.option("num_generations")
        return max(self.batch_size // group, 1) if type(group) is int and group > 0 else 1

    @property
    def batch_words(self) -> str:
        group, prompts = self.option("num_generations"), counted(self.rows_per_step, "prompt")
        return f"completions per optimizer step, {group} for each of {prompts}"

    def stock_only(self) -> dict[Technique, str]:
        narrows = self.option("use_vllm") and any(map(self.option, _NARROWING))
        asked = [name for name in _OF_ALL_LOGITS if self.option(name)]
        asked += ["top_entropy_quantile"] * (self.option("top_entropy_quantile") not in (None, 1))
        asked += ["use_vllm"] * bool(narrows)
        return {each: f"`{name}` is left to TRL" for name in asked for each in _BY_THE_HEAD}

    def accumulation_effects(self) -> list[str]:
        return ["sampling may draw other completions"]

    def as_computed(self, step: StepShape, techniques: Collection[Technique]) -> StepShape:
        """At its worst, where every completion runs to the limit."""
        group, tokens = self.option("num_generations"), self.option("max_completion_length")
        lengths = [length + tokens for length in step.lengths for _ in range(group)]
        groups = [(n // group, length - tokens - 1) for n, length in enumerate(lengths)]
        shape = StepShape(lengths=lengths, trained=[tokens] * len(lengths), groups=groups)
        return shape.as_computed(techniques)

    def extra_bytes(self, device: Device) -> dict[str, int]:
        if not self.option("use_vllm") or self.option("vllm_mode") != "colocate":
            return {}
        share = self.option("vllm_gpu_memory_utilization")
        return {"vLLM": round(share * device.total_bytes) if isinstance(share, float) else 0}

    def completion_bytes(self, model: Model, data: Data, value_bytes: int) -> int:
        """Its keys and values, and a layer's work on its prompt."""
        if self.option("use_vllm"):
            return 0
        prompt = min(data.longest, data.max_length)
        tokens: int = prompt + self.option("max_completion_length")
        # The cache grows by copying, one layer at a time.
        cache = 2 * (model.layers + 1) * (model.key_width or model.hidden_size) * tokens
        values = cache + prompt * 2 * model.layer_width
        return values * value_bytes + model.vocabulary * _LOGIT_BYTES

    @classmethod
    def settings(cls, facts: Facts) -> dict[str, Setting]:
        return super().settings(facts) | (
            {"rewards": _rewards(facts.sampled)} if facts.plan else {}
        )

    @classmethod
    def figures(cls, metrics: Mapping[str, float]) -> list[Figure]:
        cut_off = f"{metrics['cut_off']:.0%} cut off"
        return [Figure("Spread", f"{metrics['reward_spread']:.3f}", cut_off)]


def _rewards(sampled: Sampled | None) -> Setting:
    why = "only differences among the completions of one prompt teach"
    if not sampled:
        return Setting(asked="as given", planned="they differ", reason=why)
    figures = (f"{r.name} {r.mean:.3g} ± {r.spread:.2g}" for r in sampled.rewards)
    return Setting(
        asked="as given",
        planned="they differ",
        reason=why,
        observed="they differ" if sampled.tied_groups < sampled.groups else "all tied",
        detail=f"{listing(figures)}, in {counted(sampled.groups, 'group')} of "
        f"{sampled.group_size}; {sampled.cut_off_share:.0%} cut off",
    )
