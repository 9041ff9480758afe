"""Arguments and imports of older notebooks, and what has become of each."""

from dataclasses import dataclass

CONFIGS = (
    "TrainingArguments", "Seq2SeqTrainingArguments", "SFTConfig", "DPOConfig", "GRPOConfig",
    "KTOConfig", "RewardConfig",
)  # fmt: skip
TRAINERS = ("Trainer", "Seq2SeqTrainer", "SFTTrainer", "DPOTrainer", "GRPOTrainer", "KTOTrainer")
_LOADERS = ("from_pretrained",)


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
