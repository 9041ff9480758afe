"""Predicted against observed peaks of tensor memory, and one recipe under falling limits.

Observed is by CUDA's allocator or torch's profiler, over the whole of a short run's training.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from in_process import work_here
from tables import print_table
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL, SAMPLES, conversations, recipe_keys, skip_without

import ftmagic
from ftmagic.engine.probes import PeakMemory, ProfiledPeak
from ftmagic.runs.worker import flow

# Random weights, in a published model's widths, with six of its layers.
SHAPES = {
    "qwen2": (896, 4864, 14, 2, 64, 151_936),
    "qwen3": (1024, 3072, 16, 8, 128, 151_936),
    "gemma3_text": (640, 2048, 4, 1, 256, 262_144),
    "mistral": (1024, 3584, 8, 2, 128, 49_152),
    "phi3": (768, 2048, 8, 8, 96, 49_152),
}
GPT2 = "distilbert/distilgpt2"
MIXES: list[tuple[str, str, dict[str, Any]]] = [
    (MODEL, "long", {}),
    (MODEL, "long", {"checkpointing": "on"}),
    (MODEL, "long", {"max_length": 128, "quantization": "none"}),
    (MODEL, "long", {"max_length": 256, "precision": "fp32"}),
    (MODEL, "long", {"max_length": 256, "fast_path": "off"}),
    (MODEL, "short", {}),
    (MODEL, "short", {"checkpointing": list(range(15)), "quantization": "none"}),
    (GPT2, "long", {}),
    (GPT2, "long", {"max_length": 128, "checkpointing": "on", "quantization": "none"}),
    ("qwen2", "long", {}),
    ("qwen2", "short", {"checkpointing": "on", "precision": "fp32"}),
    ("qwen3", "long", {"quantization": "none"}),
    ("qwen3", "long", {"checkpointing": [0, 1, 2]}),
    ("gemma3_text", "long", {"max_length": 256}),
    ("mistral", "long", {"checkpointing": "on", "quantization": "none"}),
    ("phi3", "long", {"lora": {"r": 64}}),
]
LIMITS = ("2GiB", "900MiB", "500MiB")
IGNORED = ["untrained-special-tokens", "stop-token-not-trained"]  # rows are cut on purpose


def with_random_weights(kind: str, folder: Path) -> str:
    if not (folder := folder / kind).exists():
        names = "hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
        shape = dict(zip([*names.split(), "vocab_size"], SHAPES[kind], strict=True))
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": 1, "pad_token_id": None}
        config = AutoConfig.for_model(kind, num_hidden_layers=6, **shape, **ids)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


def observe(keys: dict[str, Any]) -> tuple[Any, int]:
    """The run, and the peak of its training."""
    usual, peaks = flow.train, []

    def watched(job: Any, trainer: Any, *others: Any) -> Any:
        device = trainer.args.device
        with ProfiledPeak(trainer.model) if device.type == "cpu" else PeakMemory(device) as peak:
            ended = usual(job, trainer, *others)
        peaks.append(peak.bytes)
        return ended

    with mock.patch.object(flow, "train", watched), contextlib.redirect_stdout(sys.stderr):
        return ftmagic.train(ftmagic.Recipe(**keys), fresh=True), peaks[0]


def mebibytes(count: int) -> str:
    return f"{count / 2**20:,.0f}"


def compare_mixes(samples: Path, scratch: Path) -> None:
    rows, errors = [], []
    for model, workload, changes in MIXES:
        name = with_random_weights(model, scratch) if model in SHAPES else model
        keys = recipe_keys(conversations(workload, samples, 16), name) | changes
        run, peak = observe(keys | {"output": scratch, "ignore": IGNORED})
        predicted = run.report.to_dict()["memory"]["predicted_bytes"]
        errors.append(predicted / peak - 1)
        settings = run.report.settings
        words = [f"{settings[key].planned}" for key in ("max_length", "precision", "quantization")]
        words[0] = words[0] if workload == "long" else workload
        words += [settings[key].planned for key in ("checkpointing", "fast_path")]
        figures = [mebibytes(predicted), mebibytes(peak), f"{errors[-1]:+.1%}"]
        rows.append([model.rpartition("/")[2], *words, *figures])
    head = "Model, Length, Precision, Quantization, Checkpointing, Fast path"
    print_table([*head.split(", "), "Predicted MiB", "Observed MiB", "Error"], rows)
    print(f"Mean error {fmean(map(abs, errors)):.1%}, worst {max(map(abs, errors)):.1%}.\n")


def lower_the_limit(samples: Path, scratch: Path) -> None:
    keys = recipe_keys(conversations("long", samples, 24), MODEL)
    keys |= {"precision": "fp32", "max_length": 256, "output": scratch, "ignore": IGNORED}
    runs = {limit: observe(keys | {"memory_limit": limit}) for limit in LIMITS}
    first, rows = runs[LIMITS[0]][0].history.loss, []
    for limit, (run, peak) in runs.items():
        plan = run.report.to_dict()["plan"]
        shape = [str(plan["micro_batch_tokens"]), str(len(plan["checkpointed"]))]
        rows.append(
            [limit, *shape, mebibytes(peak), f"{(run.history.loss - first).abs().max():.0e}"]
        )
    head = "`memory_limit`, Tokens at a time, Layers checkpointed, Observed MiB, Losses differ by"
    print_table(head.split(", "), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=Path, default=SAMPLES)
    skip_without(samples := parser.parse_args().samples)
    work_here()
    with tempfile.TemporaryDirectory() as folder:
        compare_mixes(samples, Path(folder))
        lower_the_limit(samples, Path(folder))
