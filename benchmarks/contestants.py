"""One measurement, in a process of its own: `contestants.py SPEC` prints the result as JSON.

The first step warms up, and the others are timed. Memory is the peak of the process that trains,
from its start: resident memory on a CPU, and tensors on a GPU.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import psutil
from workloads import (
    COMPLETION_TOKENS,
    GROUP,
    MAX_LENGTH,
    RANK,
    RATE,
    ROWS_PER_STEP,
    SEED,
    are_groups,
    recipe_keys,
    short_words,
    tokenized,
)

Result = dict[str, Any]


def run_ftmagic(rows: Any, model: str, output: str, **keys: Any) -> Result:
    import ftmagic

    with _same_completions(rows, model):
        run = ftmagic.train(ftmagic.Recipe(**recipe_keys(rows, model) | keys, output=output))
    psutil.wait_procs(list(filter(None, [run._watch.worker()])))  # so that its peak counts
    first, last = run.history.iloc[0], run.history.iloc[-1]
    facts = run.report.to_dict()
    return {
        "tokens": int(last.tokens - first.tokens),
        "seconds": last.seconds - first.seconds,
        "losses": run.history.loss.tolist(),
        "grad_norms": run.history.grad_norm.tolist(),
        "predicted": facts["memory"]["predicted_bytes"],
        "fast_path": run.report.settings["fast_path"].observed,
        "bytes": int(last.memory_bytes) if facts["device"]["kind"] == "cuda" else _most_resident(),
    }


def _same_completions(rows: Any, model: str) -> AbstractContextManager[None]:
    if not are_groups(rows):
        return nullcontext()
    from dictation import dictating
    from in_process import work_here
    from transformers import AutoTokenizer

    work_here()
    return dictating(rows, AutoTokenizer.from_pretrained(model))


def run_baseline(
    rows: Any, model: str, output: str, library: str, max_length: int = MAX_LENGTH, **settings: Any
) -> Result:
    """Without `settings`, at the library's defaults."""
    import torch
    import transformers
    from datasets import Dataset

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    examples = tokenized(rows, tokenizer, max_length)
    trainer = _trainer(library, model, tokenizer, Dataset.from_list(examples), output, **settings)
    if not are_groups(rows):
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(examples)
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *arguments: Any, logs: Any, **others: Any) -> None:
            if "loss" in logs:  # which has waited for the device
                ends.append(time.monotonic())

    trainer.add_callback(Clock())
    with _same_completions(rows, model):
        trainer.train()
    on_gpu, steps = torch.cuda.is_available(), [e for e in trainer.state.log_history if "loss" in e]
    sampled = are_groups(rows) and steps[-1]["num_tokens"] - steps[0]["num_tokens"]
    return {
        "tokens": sampled or sum(map(_tokens, examples[ROWS_PER_STEP:])),
        "seconds": ends[-1] - ends[0],
        "losses": [each["loss"] for each in steps],
        "grad_norms": [each["grad_norm"] for each in steps],
        "bytes": torch.cuda.max_memory_allocated() if on_gpu else _most_resident(),
    }


def _tokens(example: dict[str, list[int]]) -> int:
    """A pair's prompt counts for each of its answers."""
    parts = ("input_ids", "prompt_ids", "prompt_ids", "chosen_ids", "rejected_ids")
    return sum(len(example.get(part, ())) for part in parts)


def _trainer(
    library: str,
    name: str,
    tokenizer: Any,
    dataset: Any,
    output: str,
    precision: str = "bf16",
    autocast: bool = True,
    rows_at_once: int = ROWS_PER_STEP,
    attention: str = "sdpa",
    **fields: Any,
) -> Any:
    import peft
    import torch
    import transformers
    import trl
    from synthetic import nf4

    from ftmagic.models.device import DTYPES
    from ftmagic.models.libraries import keep_4bit_layout

    on_gpu = torch.cuda.is_available()
    torch.manual_seed(SEED)
    if library == "unsloth":
        model, lora = _of_unsloth(name, DTYPES[precision], fields), None
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            quantization_config=nf4(DTYPES[precision]),
            dtype=DTYPES[precision],
            device_map=0 if on_gpu else "cpu",
            attn_implementation=attention,
            use_kernels=False,
        )
        lora = peft.LoraConfig(
            r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    model.config.use_cache = False
    fields |= {
        "output_dir": output,
        "per_device_train_batch_size": rows_at_once,
        "gradient_accumulation_steps": ROWS_PER_STEP // rows_at_once,
        "bf16": autocast and precision == "bf16",
        "fp16": autocast and precision == "fp16",
        "learning_rate": RATE,
        "num_train_epochs": 1,
        "seed": SEED,
        "use_cpu": not on_gpu,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if "chosen_ids" in dataset.column_names:
        trl.DPOTrainer._prepare_dataset = lambda self, dataset, *others: dataset
        arguments = trl.DPOConfig(max_length=None, **fields)
        return trl.DPOTrainer(
            model, None, arguments, None, dataset, processing_class=tokenizer, peft_config=lora
        )
    if "prompt" in dataset.column_names:
        # Else, after the first sampling on an AVX512-BF16 CPU, no gradient would pass the base.
        keep_4bit_layout(model)
        fields |= {"num_generations": GROUP, "max_completion_length": COMPLETION_TOKENS}
        arguments = trl.GRPOConfig(shuffle_dataset=False, **fields)
        return trl.GRPOTrainer(
            model, short_words, arguments, dataset, processing_class=tokenizer, peft_config=lora
        )
    if library != "trainer":
        arguments = trl.SFTConfig(max_length=None, **fields)
        return trl.SFTTrainer(
            model, arguments, train_dataset=dataset, processing_class=tokenizer, peft_config=lora
        )
    return transformers.Trainer(
        peft.get_peft_model(model, lora),
        transformers.TrainingArguments(**fields),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        dataset,
    )


def _of_unsloth(name: str, dtype: Any, fields: dict[str, Any]) -> Any:
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(name, 32_768, dtype=dtype, load_in_4bit=True)
    checkpointing = fields.get("gradient_checkpointing", "unsloth")
    return FastLanguageModel.get_peft_model(
        model, RANK, lora_alpha=2 * RANK, use_gradient_checkpointing=checkpointing
    )


def measure_apart(spec: dict[str, Any], environ: dict[str, str]) -> Result | None:
    """None where it fails, as by running out of memory."""
    command = [sys.executable, __file__, json.dumps(spec)]
    environ = os.environ | environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    if done.returncode:
        print(spec, "failed:", done.stderr[-400:], file=sys.stderr)
        return None
    result = json.loads(done.stdout.splitlines()[-1])
    result["rate"] = result["tokens"] / result["seconds"]
    print(spec, result, file=sys.stderr)
    return result


def _most_resident() -> int:
    # A worker counts among the children only once it has been waited for.
    psutil.wait_procs(psutil.Process().children(), timeout=30)
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    unit = 1 if sys.platform == "darwin" else 1024
    return max(resource.getrusage(each).ru_maxrss for each in whose) * unit


if __name__ == "__main__":
    spec = json.loads(sys.argv[1])
    if spec.get("library") == "unsloth":
        import unsloth  # noqa: F401  # before the libraries that it patches
    chosen = json.loads(Path(spec.pop("rows")).read_text(encoding="utf-8"))
    with tempfile.TemporaryDirectory() as folder:
        measure = run_baseline if "library" in spec else run_ftmagic
        print(json.dumps(measure(chosen, output=folder, **spec)))
