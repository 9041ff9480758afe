"""Fields of TRL's config that ftmagic treats specially under `trainer:`."""

MICRO_BATCH_FIELD = "per_device_train_batch_size"

# These change only how a run is carried out, so they do not identify it.
EXECUTION_FIELDS = (
    MICRO_BATCH_FIELD,
    "pad_to_multiple_of",
    "report_to",
    "run_name",
    "torch_empty_cache_steps",
    "vllm_gpu_memory_utilization",
)


def _each(names: str, text: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), text)


# Setting one of these would contradict the recipe or what the panel shows. Each has its cure.
OWNED_FIELDS = {
    **_each("learning_rate", "Write `learning_rate:` at the top level."),
    **_each("num_train_epochs", "Write `epochs:` at the top level."),
    **_each("max_steps", "Write `max_steps:` at the top level."),
    **_each("max_length", "Write `max_length:` at the top level."),
    **_each("seed data_seed", "Write `seed:` at the top level."),
    **_each("output_dir", "Write `output:` at the top level."),
    **_each("trust_remote_code", "Write `trust_remote_code:` at the top level."),
    **_each("bf16 fp16 bf16_full_eval fp16_full_eval", "Write `precision:` at the top level."),
    **_each(
        "gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing "
        "activation_checkpointing_kwargs activation_offloading",
        "Write `checkpointing:` at the top level.",
    ),
    **_each(
        "gradient_accumulation_steps auto_find_batch_size",
        "Write `batch_size:`, the rows per optimizer step. Gradient accumulation is automatic.",
    ),
    **_each("assistant_only_loss completion_only_loss", "Write `train_on:` at the top level."),
    **_each("dataset_text_field", "Write `columns: {text: NAME}` at the top level."),
    **_each("model_init_kwargs", "Write `revision:`, `quantization:` or `precision:` instead."),
    **_each("use_cpu no_cuda", "To train on the CPU, set `CUDA_VISIBLE_DEVICES` to empty text."),
    **_each(
        "packing packing_strategy eval_packing group_by_length train_sampling_strategy "
        "dataloader_drop_last",
        "Remove it: a step's rows depend only on the data, `seed` and `batch_size`.",
    ),
    **_each(
        "eos_token pad_token truncation_mode dataset_kwargs",
        "Remove it: ftmagic tokenizes the rows, and takes the stop token from the template.",
    ),
    **_each("chat_template_path", "Write `chat_template:` at the top level."),
    **_each(
        "deepspeed fsdp fsdp_config parallelism_config accelerator_config local_rank ddp_backend",
        "Write `devices:` and `strategy:` at the top level.",
    ),
    **_each(
        "generation_batch_size steps_per_generation num_iterations",
        "Remove it: each step samples `batch_size` new completions, and learns from them once.",
    ),
    **_each("load_best_model_at_end", "Write `keep: best` at the top level."),
    **_each("chat_template_kwargs", "Write `template_options:` at the top level."),
    **_each("sync_ref_model", "Remove it: the reference stays the model that the run began with."),
    **_each(
        "push_to_hub resume_from_checkpoint enable_jit_checkpoint",
        "Remove it: running the cell again resumes, and `run.adapter` is the result.",
    ),
}

# Harmless, and common in pasted configs, so these draw a warning only.
INERT_FIELDS = {
    **_each(
        "logging_steps logging_strategy logging_first_step logging_nan_inf_filter disable_tqdm",
        "every step is recorded in `run.history`",
    ),
    **_each(
        "save_steps save_strategy save_total_limit save_only_model",
        "`save_every` says when checkpoints are saved",
    ),
    **_each(
        "per_device_eval_batch_size precompute_ref_batch_size",
        "all rows go in micro-batches of the planned size",
    ),
    **_each(
        "shuffle_dataset dataset_num_proc dataloader_num_workers dataloader_pin_memory "
        "remove_unused_columns",
        "ftmagic prepares and orders the rows",
    ),
}


def without_secrets(fields: dict[str, object]) -> dict[str, object]:
    for name in ("hub_token", "push_to_hub_token", "token"):
        if name in fields:
            raise ValueError(
                f"must not hold `{name}`, because a recipe is stored with its run. "
                "Put the token in the `HF_TOKEN` environment variable."
            )
    return fields
