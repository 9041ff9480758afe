"""Arguments and imports of older notebooks, what has become of each, and which a cell holds."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from ftmagic.messages import Finding, counted, shortened

CONFIGS = (
    "TrainingArguments", "Seq2SeqTrainingArguments", "SFTConfig", "DPOConfig", "GRPOConfig",
    "KTOConfig", "RewardConfig",
)  # fmt: skip
TRAINERS = ("Trainer", "Seq2SeqTrainer", "SFTTrainer", "DPOTrainer", "GRPOTrainer", "KTOTrainer")
_LOADERS = ("from_pretrained",)

MOVED_IMPORTS = {
    "DataCollatorForCompletionOnlyLM": "gone: give `prompt` and `completion` columns, or pass "
    "`SFTConfig(assistant_only_loss=True)`",
    "setup_chat_format": "`clone_chat_template`, or `SFTConfig(chat_template_path=...)`",
    "prepare_model_for_int8_training": "gone: TRL needs no such preparation",
    **dict.fromkeys(
        ("ORPOTrainer", "ORPOConfig", "CPOTrainer", "CPOConfig", "GKDTrainer", "OnlineDPOTrainer"),
        "in `trl.experimental`",
    ),
    **dict.fromkeys(
        ("PPOTrainer", "PPOConfig", "AutoModelForCausalLMWithValueHead"), "no longer exported"
    ),
}

_UNEXPECTED = re.compile(r"(?:(\w+)\.)?\w+\(\) got an unexpected keyword argument '(\w+)'")
_IMPORT = re.compile(r"cannot import name '(\w+)' from '(?:trl|peft|transformers)")
_LIBRARIES = ("trl", "transformers")


@dataclass(frozen=True)
class Rename:
    old: str
    callees: tuple[str, ...]
    now: str
    """What to write instead, in which `VALUE` stands for what was passed."""


def _each(names: str, callees: tuple[str, ...], now: str) -> list[Rename]:
    return [Rename(name, callees, now.replace("NAME", name)) for name in names.split()]


RENAMES = [
    Rename("evaluation_strategy", CONFIGS, "`eval_strategy=VALUE`"),
    Rename("warmup_ratio", CONFIGS, "`warmup_steps=VALUE`, which below 1 is a share"),
    Rename("group_by_length", CONFIGS, '`train_sampling_strategy="group_by_length"`, if True'),
    Rename("no_cuda", CONFIGS, "`use_cpu=VALUE`"),
    Rename("per_gpu_train_batch_size", CONFIGS, "`per_device_train_batch_size=VALUE`"),
    Rename("per_gpu_eval_batch_size", CONFIGS, "`per_device_eval_batch_size=VALUE`"),
    Rename("push_to_hub_token", CONFIGS, "`hub_token`"),
    Rename("adafactor", CONFIGS, '`optim="adafactor"`, if True'),
    Rename("logging_dir", CONFIGS, "the `TENSORBOARD_LOGGING_DIR` variable"),
    Rename("use_liger", CONFIGS, '`model_init_kwargs={"use_kernels": True}`, if True'),
    Rename("max_seq_length", CONFIGS, "`max_length=VALUE`"),
    *_each("dispatch_batches split_batches", CONFIGS, '`accelerator_config={"NAME": VALUE}`'),
    *_each(
        "overwrite_output_dir save_safetensors use_mps_device fp16_opt_level "
        "half_precision_backend num_of_sequences chars_per_token dataset_batch_size",
        (*CONFIGS, "SFTTrainer"),
        "gone: remove it",
    ),
    Rename("tokenizer", TRAINERS, "`processing_class=VALUE`"),
    Rename("max_seq_length", ("SFTTrainer",), "`SFTConfig(max_length=VALUE)`"),
    *_each(
        "dataset_text_field packing dataset_num_proc dataset_kwargs eval_packing "
        "model_init_kwargs neftune_noise_alpha",
        ("SFTTrainer",),
        "`SFTConfig(NAME=VALUE)`",
    ),
    *_each(
        "beta loss_type max_length precompute_ref_log_probs",
        ("DPOTrainer",),
        "`DPOConfig(NAME=VALUE)`",
    ),
    *_each(
        "max_prompt_length max_completion_length max_target_length",
        ("DPOTrainer", "DPOConfig"),
        "gone: `max_length` limits prompt and answer together",
    ),
    Rename("max_prompt_length", ("GRPOConfig",), "gone: shorten the prompts beforehand"),
    *_each(
        "model_adapter_name ref_adapter_name force_use_ref_model reference_free rpo_alpha "
        "generate_during_eval",
        ("DPOTrainer", "DPOConfig"),
        "gone: remove it",
    ),
    *_each(
        "load_in_4bit load_in_8bit",
        _LOADERS,
        "`quantization_config=BitsAndBytesConfig(NAME=VALUE)`",
    ),
    Rename("use_auth_token", _LOADERS, "`token`"),
    Rename("use_flash_attention_2", _LOADERS, '`attn_implementation="flash_attention_2"`, if True'),
]


def refused_name(text: str) -> str | None:
    found = _UNEXPECTED.search(text) or _IMPORT.search(text)
    return found[found.lastindex or 1] if found else None


def explain_renamed(text: str, source: str) -> Finding | None:
    name = refused_name(text)
    if name is None or not (name in MOVED_IMPORTS or any(r.old == name for r in RENAMES)):
        return None
    listed = sorted(set(_old_names(source)))
    lines = [f"line {line}: {change}" for line, _, change in listed]
    if name not in (old for _, old, _ in listed):
        if not (change := _from_message(text, name)):
            return None
        lines.append(change)
    others = f" The cell has {counted(len(lines), 'such name')}." if len(lines) > 1 else ""
    return Finding(
        id="version-mismatch",
        level="error",
        message=f"`{name}` is from an older version of the libraries.{others}",
        fix="\n".join([f"Change {'them all' if others else 'it'}:", *lines]),
    )


def _from_message(text: str, name: str) -> str | None:
    if name in MOVED_IMPORTS:
        return f"`{name}` is now {MOVED_IMPORTS[name]}"
    found = _UNEXPECTED.search(text)
    owner = found[1] if found else None
    # A model's constructor gets what `from_pretrained` does not know.
    owner = "from_pretrained" if re.search(r"For[A-Z]|Model$", owner or "") else owner
    fitting = [r for r in RENAMES if r.old == name and (owner is None or owner in r.callees)]
    return _change(fitting[0], "...") if fitting else None


def _old_names(source: str) -> Iterator[tuple[int, str, str]]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    assigned = {
        target.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and "experimental" not in (node.module or ""):
            for alias in node.names:
                if now := MOVED_IMPORTS.get(alias.name):
                    yield alias.lineno, alias.name, f"`{alias.name}` is now {now}"
        elif isinstance(node, ast.Call):
            callee = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            for name, value in _keywords(node, assigned):
                for rename in RENAMES:
                    if rename.old == name and callee in rename.callees and _is_gone(name, node):
                        yield value.lineno, name, _change(rename, ast.unparse(value))


def _keywords(node: ast.expr, assigned: dict[str, ast.expr]) -> Iterator[tuple[str, ast.expr]]:
    """The keywords of a call or a dict, through `**` too."""
    pairs: list[tuple[object, ast.expr]] = []
    if isinstance(node, ast.Call):
        pairs = [(keyword.arg, keyword.value) for keyword in node.keywords]
    elif isinstance(node, ast.Dict):
        pairs = [
            (getattr(k, "value", None), v) for k, v in zip(node.keys, node.values, strict=True)
        ]
    for name, value in pairs:
        if isinstance(name, str):
            yield name, value
        else:
            key = getattr(value, "id", "")
            rest = {other: each for other, each in assigned.items() if other != key}
            yield from _keywords(assigned.get(key, value), rest)


def _is_gone(name: str, call: ast.Call) -> bool:
    """Whether the argument is gone, judged by the installed library, where it is loaded: an older
    host still takes some."""
    callee = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    if callee == "from_pretrained":
        owner = ast.unparse(getattr(call.func, "value", call.func))
        version = str(getattr(sys.modules.get("transformers"), "__version__", ""))
        # Unsloth's loaders take `load_in_4bit` as their own argument.
        return not owner.startswith("Fast") and not version.startswith("4.")
    for library in filter(None, map(sys.modules.get, _LIBRARIES)):
        if kind := vars(library).get(callee):
            return name not in inspect.signature(kind).parameters
    return True


def _change(rename: Rename, value: str) -> str:
    return f"`{rename.old}` is now {rename.now.replace('VALUE', shortened(value, 40))}"
