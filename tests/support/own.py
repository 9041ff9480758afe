"""Trainers as users build them, and a host that patches them."""

import functools

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

from tests.support.tiny import colour_rows

HAS_RENAMED_CHECKPOINTING = hasattr(TrainingArguments, "activation_checkpointing")
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
REENTRANT = {
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": True},
}
_USUAL = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 3,
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}


def base_model(folder, four_bit=False, compute=torch.float32, **options):
    if four_bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute
        )
    return AutoModelForCausalLM.from_pretrained(folder, device_map={"": "cpu"}, **options)


def with_lora(model, **options):
    torch.manual_seed(0)
    usual = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "lora_dropout": 0.1}
    return get_peft_model(model, LoraConfig(**usual | options))


def conversations():
    return [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
        }
        for row in colour_rows()
    ]


def sft_trainer(folder, model=None, rows=None, tokenizer=None, parts=None, **arguments):
    rows = conversations() if rows is None else rows
    return SFTTrainer(
        model or with_lora(base_model(folder)),
        SFTConfig("out", **_USUAL | arguments),
        train_dataset=Dataset.from_list(rows) if isinstance(rows, list) else rows,
        processing_class=tokenizer or AutoTokenizer.from_pretrained(folder),
        **parts or {},
    )


def plain_trainer(folder, model=None, parts=None, **arguments):
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|im_end|>")
    texts = [f"{row['prompt']} {row['completion']}<|im_end|>" for row in colour_rows()]
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]
    usual = {"train_dataset": rows, "data_collator": DataCollatorForSeq2Seq(tokenizer)}
    model = model or with_lora(base_model(folder))
    return Trainer(model, TrainingArguments("out", **_USUAL | arguments), **usual | (parts or {}))


def with_a_cut_graph(folder):
    model = with_lora(base_model(folder), modules_to_save=["model.norm"])
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.get_input_embeddings()._forward_hooks.clear()
    return plain_trainer(folder, model)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def weights(trainer):
    return torch.cat([p.detach().flatten() for p in trainer.model.parameters() if p.requires_grad])


def patch_like_databricks(calls, wraps=False):
    """The shape that a Databricks traceback shows. Whether it uses `wraps` is not known."""

    def _create_patch_function(original_method):
        def patched_fit_function(self, *args, **kwargs):
            call_succeeded = False
            try:
                result = original_method(self, *args, **kwargs)
                call_succeeded = True
                return result
            finally:
                calls.append(call_succeeded)

        return (
            functools.wraps(original_method)(patched_fit_function)
            if wraps
            else patched_fit_function
        )

    return _create_patch_function(Trainer.train)
