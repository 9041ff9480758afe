"""GRPO: what real groups of completions, and their rewards, look like."""

from ftmagic.messages import code, counted, listing
from ftmagic.methods.grpo.method import Grpo
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.facts import Device, Sampled
from ftmagic.records.host import Host
from ftmagic.records.model import Model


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
    dropped = ", and `mask_truncated_completions` takes their loss away" * sampled.drops_cut_off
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
