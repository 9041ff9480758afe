"""Messages whose cause is established. The first that matches is the explanation."""

from dataclasses import dataclass

from ftmagic.host.versions import install_line

_GUARD = "Put `%%finetune --python` on top of the cell that calls `train()`, and run it again."
_RESTART = "Restart the kernel; on Databricks, with `dbutils.library.restartPython()`."


@dataclass(frozen=True)
class Known:
    id: str
    pattern: str
    cause: str
    cure: str
    in_recipe: str = ""
    """The cure for a recipe's run, where that is another."""


KNOWN = [
    Known(
        "gc-reentrant-ddp",
        r"mark a variable ready only once|marked as ready twice",
        "The model was wrapped in DDP, and reentrant checkpointing fired its hooks twice. On one "
        "GPU, DDP comes from a stray `LOCAL_RANK`. 4-bit weights and MLflow play no part, and "
        "`ACCELERATE_USE_DDP`, `_set_static_graph()` and `device_map` do not cure it.",
        f"{_GUARD} By hand: restart, and pass "
        '`gradient_checkpointing_kwargs={"use_reentrant": False}`.',
    ),
    Known(
        "leftover-ddp-hooks",
        r"unmarked_param_indices\.empty|Expected to have finished reduction in the prior",
        "DDP is still waiting for a backward pass that never ended: an earlier attempt failed, or "
        "a trainable parameter gets no gradient.",
        f"{_GUARD} Under a real launcher, pass `ddp_find_unused_parameters=True`.",
    ),
    Known(
        "stray-distributed-env",
        r"Default process group has not been initialized|environment variable \w+ expected, but "
        r"not set|clients joined|try exporting rank 0's hostname as MASTER_ADDR",
        "Variables such as `LOCAL_RANK` or `WORLD_SIZE` made this process take itself for one of "
        "several, and the others are not there.",
        "Put `%%finetune --python` on top of the cell that builds the training arguments. Under "
        "a real launcher, find the rank that died first.",
    ),
    Known(
        "accelerator-state-reset",
        r"AcceleratorState`? object has no attribute|AcceleratorState has already been initialized",
        "Training arguments were built after this trainer, and that replaced the accelerate state "
        "which it relies on.",
        f"Build the trainer again. Or: {_GUARD}",
    ),
    Known(
        "folklore-variables",
        r"has no attribute '_set_static_graph'",
        "That method belongs to torch's DDP wrapper. The advice to call it on a model is invented.",
        f"Remove the call. {_GUARD}",
    ),
    Known(
        "dataparallel-multi-gpu",
        r"does not support `?nn\.DataParallel|chunk expects at least a 1-dimensional tensor",
        "This process sees several GPUs, so the trainer chose DataParallel, under which TRL "
        "cannot work.",
        'Restart, and set `os.environ["CUDA_VISIBLE_DEVICES"] = "0"` before any import.',
    ),
    Known(
        "device-map-conflict",
        r"device_map='auto'`? in any distributed mode|on a different device than the one you|"
        r"on multiple devices in any distributed mode",
        "The model was placed as it loaded, and the trainer runs distributed or on another device.",
        "Load it with `ftmagic.load_model`, which puts it whole on this process's device. If no "
        "launcher is running, also put `%%finetune --python` on top of the cell.",
    ),
    Known(
        "device-map-conflict",
        r"Cannot access accelerator device when none is available|Torch not compiled with CUDA|"
        r"Found no NVIDIA driver",
        'The code names a GPU, as `device_map={"": 0}` does, and torch sees none.',
        "Attach a GPU to the notebook, or load with `ftmagic.load_model`. `%finetune doctor` says "
        "why a GPU that is there is not used.",
    ),
    Known(
        "quantized-model-spills",
        r"Some modules are dispatched on the CPU or the disk|with CPU or disk offload",
        "Too little of the GPU's memory was free, so part of the model was put elsewhere. The "
        "offload flag that the message offers is no cure for training.",
        "Run `%finetune free` or restart. If the GPU was empty, choose a smaller model.",
    ),
    Known(
        "notebook-launcher-fork",
        r"Cannot re-initialize CUDA in forked subprocess",
        "An earlier cell or import started CUDA, and a process that has done so cannot be forked.",
        "Restart the kernel and touch no GPU before the launcher, or run a script with torchrun.",
    ),
    Known(
        "gpu-arch-unsupported",
        r"no kernel image is available for execution",
        "This build of torch or bitsandbytes has no code for the GPU, as with Kaggle's P100.",
        "Choose another GPU, such as a T4, or install a build that lists this one.",
    ),
    Known(
        "gc-no-grads",
        r"element 0 of tensors does not require grad|None of the inputs have requires_grad",
        "No gradient reaches a trained weight. Either the adapter was loaded frozen, or reentrant "
        "checkpointing stands behind frozen embeddings.",
        "Load an adapter with `is_trainable=True`, and pass `use_reentrant` as False. "
        "`%finetune doctor trainer` tells which it is.",
    ),
    Known(
        "bf16-on-old-gpu",
        r"Your setup doesn't support bf16",
        "bf16 is on, in TRL by default, and this device cannot run it.",
        "On an older GPU pass `bf16=False, fp16=True`; on a CPU, `bf16=False, use_cpu=True`.",
    ),
    Known(
        "fp16-scaler-dtype",
        r"Attempting to unscale FP16 gradients|_amp_foreach_non_finite_check_and_unscale",
        "fp16's loss scaler needs the trained weights in fp32, and they are in 16 bits.",
        f"{_GUARD} It widens them.",
    ),
    Known(
        "fp16-overflow-nan",
        r"probability tensor contains either .inf., .nan.",
        "The model's output is not finite. It overflowed fp16, or training made a weight NaN.",
        "Compute in bf16 or fp32. If the loss was NaN, train again from the base.",
    ),
    Known(
        "flash-attention-unsupported",
        r"FlashAttention only supports Ampere|FlashAttention\d? has been toggled on|"
        r"FlashAttention only support fp16 and bf16",
        "The model was asked to use FlashAttention, which needs its package, an Ampere GPU or a "
        "later one, and 16 bits.",
        'Load the model with `attn_implementation="sdpa"`.',
    ),
    Known(
        "checkpointing-impossible",
        r"pin_memory=True requires a CUDA",
        "Offloading moves activations from a GPU to pinned memory, and there is no GPU.",
        "Remove `activation_offloading`, and `offload` from the checkpointing options.",
    ),
    Known(
        "no-chat-template",
        r"chat_template is not set|does not have a chat template",
        "The rows are conversations, and this is a base model without a chat template.",
        "Start from its instruct variant, or train with `%%finetune`, which gives it a template.",
    ),
    Known(
        "template-rejects-roles",
        r"roles must alternate|System role not supported",
        "The chat template forbids a system turn, or two turns of one role in a row.",
        "Merge those turns. `%%finetune --plan` names the rows, and folds system turns itself.",
    ),
    Known(
        "assistant-mask-empty",
        r"at least one example has no assistant tokens|chat template is not training-compatible",
        "`assistant_only_loss` needs generation markers in the chat template, and a row's answer "
        "within `max_length`.",
        "Give `prompt` and `completion` columns, or use `%%finetune`, which needs no markers.",
    ),
    Known(
        "truncation-removes-answer",
        r"num_samples should be a positive integer value, but got num_samples=0",
        "No row is left to train on. TRL silently drops those whose prompt fills `max_length`.",
        "Pass `max_length=None` or a larger one, and look at `len(trainer.train_dataset)`.",
    ),
    Known(
        "prompt-prefix-mismatch",
        r"Mismatch between tokenized prompt|tokenized prompt is not a prefix",
        "The prompt is written or tokenized one way alone, and another way before its answer.",
        "Use the same template options in both, and move a prompt's last space to its answer.",
    ),
    Known(
        "tool-arguments-as-string",
        r"Can only get item pairs from a mapping",
        "A tool call's arguments are a string, as OpenAI's files have them, and the template "
        "expects an object.",
        "Parse them with `json.loads`. `%%finetune` does so itself.",
    ),
    Known(
        "json-mixed-types",
        r"JSON parse error: Column\(.{0,200}\) changed from|cannot mix (list|struct) and non-",
        "Arrow wants one type for a column, and the rows differ.",
        "Read the file with `json`, and keep tools as strings. `%%finetune` takes it as it is.",
    ),
    Known(
        "csv-values-rewritten",
        r"text input must (be )?of type .?str|TextEncodeInput must be Union",
        "A cell is not text. CSV readers turn empty cells, `None` and `NA` into missing values, "
        "and `007` into a number.",
        "Read the file with `dtype=str, keep_default_na=False`.",
    ),
    Known(
        "yaml-number-as-string",
        r"'<=?' not supported between instances of '(float|int)' and 'str'",
        "A number is text. If it came from YAML: PyYAML reads `2e-4` so, because it has no dot.",
        "Convert it with `float()`, or write `2.0e-4` in the file.",
    ),
    Known(
        "lora-targets-unmatched",
        r"Target modules .{0,500} not found in the base model|Please specify `target_modules`",
        "The LoRA targets are those of another architecture.",
        'Use `target_modules="all-linear"`.',
    ),
    Known(
        "adapter-keys-missing",
        r"Found missing adapter keys",
        "The adapter was saved under other module paths, as after PEFT wrapped a model twice. It "
        "has loaded empty.",
        "Load it on the class that it was trained on. After a double wrap, train a fresh base.",
    ),
    Known(
        "adapter-keys-missing",
        r"'CausalLMOutputWithPast' object has no attribute 'last_hidden_state'",
        "A language model stands where its backbone should. Under a TRL trainer, that happens "
        "once PEFT has wrapped the model twice, as when a cell is run again.",
        "Load the base again, and call `get_peft_model` once.",
    ),
    Known(
        "vocab-resize-mismatch",
        r"size mismatch for \S{0,200}(embed_tokens|lm_head|wte)",
        "The embeddings were resized for training, often for a pad token, and this base was not.",
        "Call `base.resize_token_embeddings(len(tokenizer))` before the adapter is loaded.",
    ),
    Known(
        "vocab-resize-mismatch",
        r"index out of range in self|srcIndex < srcSelectDimSize|device-side assert triggered",
        "An index is out of range, most often a token that has no embedding or a row longer than "
        "the model's positions. On a GPU, every later call then fails too.",
        "Restart, build the trainer, and run `%finetune doctor trainer`, which checks both.",
    ),
    Known(
        "merge-into-4bit",
        r"Merge lora module to [48]-bit linear may get different generations",
        "Merging into quantized weights rounds most of the tuning away.",
        "Call `dequantize()` on the base that was trained on, attach the adapter, and then merge. "
        '`run.export("merged")` does so.',
    ),
    Known(
        "checkpoint-incomplete",
        r"No such file or directory: .{0,300}trainer_state\.json",
        "The newest checkpoint was cut off while it was saved, and the trainer takes it unchecked.",
        "Pass the checkpoint before it, by its folder, as `resume_from_checkpoint`.",
    ),
    Known(
        "checkpoint-not-trainable",
        r"quantization method do(es)? not support training|is quantized with \w+ but you are "
        r"passing",
        "The checkpoint is already quantized, in a way that cannot be trained or changed.",
        "Load the 16-bit model that it was made from, in 4 bits.",
    ),
    Known(
        "adapter-frozen",
        r"cannot perform fine-tuning on purely quantized models|got an empty parameter list",
        "Nothing in the model can be trained: it is frozen or quantized, and has no live adapter.",
        "Attach one, or load yours with `is_trainable=True`. `ftmagic.load_model` attaches one.",
    ),
    Known(
        "output-unwritable",
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing|"
        r"inline_container\S* \. unexpected pos",
        "A file could not be written to its end: a disk is full, or limits the size of a file.",
        "A trainer keeps every checkpoint by default: pass `save_total_limit=1`. Or free some "
        "space, or move `output_dir` or `HF_HOME`.",
        in_recipe="Free some space, and run the cell again: it goes on from the last checkpoint.",
    ),
    Known(
        "output-unwritable",
        r"File too large|SIGXFSZ",
        "A file is larger than this process or this disk allows.",
        "Raise the limit (`ulimit -f`), or save to another disk. `/Workspace` takes 500 MB a file.",
    ),
    Known(
        "output-unwritable",
        r"\[Errno (?:1|13|30)\]|\(os error (?:1|13|30)\)",
        "The system refuses access to a file, or its disk is read-only.",
        "Check your rights to the file that the error names, or use another folder.",
    ),
    Known(
        "output-unwritable",
        r"\[Errno 95\]|Operation not supported \(os error 95\)",
        "The folder is on a mount, such as a Volume, that cannot append to a file or seek in it.",
        "Save to local disk, and copy whole files from there.",
    ),
    Known(
        "mlflow-active-run",
        r"Run with UUID \w+ is already active|Changing param values is not allowed",
        "A cell that failed left its MLflow run open, and this attempt logs into it.",
        'Call `mlflow.end_run("FAILED")`, and run the cell again.',
    ),
    Known(
        "mlflow-file-store",
        r"filesystem tracking backend .{0,100} is in maintenance mode",
        "MLflow no longer writes to a folder of runs, such as `./mlruns`.",
        'Call `mlflow.set_tracking_uri("sqlite:///mlflow.db")`.',
    ),
    Known(
        "version-mismatch",
        r"Transformers does not recognize this architecture",
        "The model is newer than the installed transformers.",
        f"Run `{install_line('transformers')}`. {_RESTART}",
    ),
    Known(
        "old-torchao",
        r"incompatible version of torchao",
        "The host's torchao is older than PEFT accepts.",
        "LoRA does not need it: `%pip uninstall -y torchao`.",
    ),
    Known(
        "notebook-install-broken",
        r"operator torchvision::nms does not exist",
        "An install replaced torch, and the host's torchvision was built for the old one.",
        f"`%pip uninstall -y torchvision`. {_RESTART}",
    ),
    Known(
        "notebook-install-broken",
        r"quantization requires (the latest version of )?bitsandbytes",
        "bitsandbytes is missing, or was installed after transformers had looked for it.",
        f"Run `{install_line('bitsandbytes')}`. {_RESTART}",
    ),
]
