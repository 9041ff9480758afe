"""GRPO's rows, defaults, memory, figures and checks."""

from collections.abc import Collection, Iterator, Mapping

from pydantic import JsonValue

from ftmagic.messages import Finding, code, counted, listing, mistake
from ftmagic.methods.method import Rows
from ftmagic.methods.reference import ReferenceMethod
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.costs import StepShape, Technique
from ftmagic.records.data import Data
from ftmagic.records.events import Figure, Setting
from ftmagic.records.facts import Device, Facts, Sampled
from ftmagic.records.host import Host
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
                why = "Completions are compared with others of their prompt." if least > 1 else ""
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
        if self.option("top_entropy_quantile") not in (None, 1):
            asked.append("top_entropy_quantile")
        if narrows:
            asked.append("use_vllm")
        return {each: f"`{name}` is left to TRL" for name in asked for each in _BY_THE_HEAD}

    def accumulation_effects(self) -> list[str]:
        return ["sampling may draw other completions"]

    def as_computed(self, step: StepShape, techniques: Collection[Technique]) -> StepShape:
        """The step's shape at its worst, where every completion runs to the limit."""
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
        """The bytes of a completion's keys and values, and a layer's work on its prompt."""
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


@check("reward-constant", of=Grpo)
def rewards_differ(sampled: Sampled) -> Findings:
    """Whether the completions of one prompt get different rewards."""
    groups = f"{counted(sampled.groups, 'group')} of {sampled.group_size}"
    flat = [each for each in sampled.rewards if not each.spread]
    all_tie = sampled.tied_groups == sampled.groups
    if blind := next((each for each in flat if each.looks_for), None):
        token, completions = blind.looks_for, sampled.groups * sampled.group_size
        assert token
        yield found(
            "error" if all_tie else "warning",
            f"`{blind.name}` looks for `{token.text}`, which {token.completions} of {completions} "
            "completions held. It never sees it, because TRL takes special tokens out of "
            "`completions`, and so it gives all the same reward.",
            f"Add `completion_ids` to its arguments, and look for {token.id} in each of those.",
            key="rewards",
        )
    elif all_tie:
        means = listing(f"`{each.name}` gave {each.mean:.3g}" for each in sampled.rewards)
        yield found(
            "error",
            f"In each of {groups}, all completions got the same reward, so every gradient would "
            f"be zero. On average {means}.",
            "Try the function on the completions in the evidence. If the model never succeeds, "
            "reward partial success too, or teach the format by supervised fine-tuning first.",
            evidence=" | ".join(each.text for each in sampled.examples),
            key="rewards",
        )
    elif flat:
        yield found(
            "warning",
            f"{code(each.name for each in flat)} told no completions apart in {groups}, and adds "
            "nothing until it does.",
            "If it is not meant to be that hard to earn, try it on a few completions.",
            key="rewards",
        )
    else:
        differing = sampled.groups - sampled.tied_groups
        yield found("ok", f"Rewards differ within {differing} of {groups}.")


@check("completions-cut-off", of=Grpo)
def completions_end(sampled: Sampled) -> Findings:
    """Whether most sampled completions end before their limit."""
    share = f"{sampled.cut_off_share:.0%} of the completions were cut off"
    if sampled.cut_off_share <= 0.5:
        yield found("ok", f"{share}.")
        return
    dropped = (
        ", and `mask_truncated_completions` takes their loss away" if sampled.drops_cut_off else ""
    )
    yield found(
        "error" if sampled.drops_cut_off and sampled.cut_off_share == 1 else "warning",
        f"{share} at {counted(sampled.most_tokens, 'token')}{dropped}.",
        "Raise `max_completion_length` under `trainer`, unless shorter answers are to be learnt.",
        in_code="Raise `max_completion_length`, unless shorter answers are to be learnt.",
        key="trainer.max_completion_length",
    )


@check("gc-generation-broken", "trainer", of=Grpo)
def sampling_is_as_in_use(sampled: Sampled) -> Findings:
    """Whether the trainer samples as the model does in eval mode."""
    if sampled.differs_in_training:
        yield found(
            "warning",
            "Greedy text, made as this trainer makes it, differs from that of eval mode. It "
            "samples in train mode, where dropout is on and checkpointing can lose the cache.",
            "Pass `disable_dropout=True`. If that does not help, `gradient_checkpointing=False`.",
        )
    else:
        yield found("ok", "The trainer samples as the model does in eval mode.")


@check("max-length-beyond-model", "recipe", can_be_ignored=False, of=Grpo)
def completions_have_room(method: Grpo, data: Data, model: Model) -> Findings:
    """Whether the rows, as cut, are within the model's own limit."""
    if not model.context:
        return
    prompt, most = min(data.longest, data.max_length), method.option("max_completion_length")
    if prompt + most > model.context:
        yield found(
            "error",
            f"A prompt of {prompt:,} tokens and a completion of {most:,} are more than the "
            f"{model.context:,} that the model reads.",
            "Lower `max_completion_length` under `trainer`, or `max_length`, which leaves out "
            "longer prompts.",
            key="trainer.max_completion_length",
        )


@check("vllm-unusable", "recipe", can_be_ignored=False, of=Grpo)
def vllm_can_run(method: Grpo, device: Device, host: Host) -> Findings:
    """Whether vLLM, if asked for, is installed and has a GPU."""
    if not method.option("use_vllm") or device.is_imagined:
        return
    if device.kind != "cuda" or not host.versions.get("vllm"):
        cause = "is not installed" if device.kind == "cuda" else "needs a CUDA GPU"
        fix = 'Remove `use_vllm`, or on a GPU run `%pip install "trl[vllm]"`.'
        yield found("error", f"vLLM {cause}.", fix, key="trainer.use_vllm")
