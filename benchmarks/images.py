"""Three epochs on images, beside TRL's own vision path. Each runs in a process of its own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from PIL import Image
from sklearn.datasets import load_digits
from tables import print_table
from workloads import RANK, RATE, ROWS_PER_STEP, SEED

from ftmagic.host.variables import KEEPING_FREED_MEMORY

MODEL, QUESTION, SIZE, EPOCHS = "HuggingFaceTB/SmolVLM-256M-Instruct", "Which digit?", 512, 3


def digits(count: int) -> list[dict[str, Any]]:
    found = load_digits()
    images = (Image.fromarray((255 - 15 * each).astype("uint8")) for each in found.images[:count])
    return [
        {"image": image.resize((128, 128)).convert("RGB"), "prompt": QUESTION, "completion": str(n)}
        for image, n in zip(images, found.target, strict=False)
    ]


def of_ftmagic(count: int, output: str) -> tuple[float, str]:
    """The features that the trial has computed are forgotten before the clock starts."""
    from in_process import work_here

    import ftmagic
    from ftmagic.runs.worker import flow

    def train(job: Any, trainer: Any, *others: Any, usual: Any = flow.train) -> Any:
        trainer.setup.image_features._kept.clear()
        return usual(job, trainer, *others)

    work_here()
    flow.train = train
    keys = {"epochs": EPOCHS, "learning_rate": RATE, "eval_data": "none", "output": output}
    roles = {name: name for name in ("image", "prompt", "completion")}
    run = ftmagic.train(ftmagic.Recipe(model=MODEL, data=digits(count), columns=roles, **keys))
    return run.history.seconds.iloc[-1], f"fast path {run.report.settings['fast_path'].observed}"


def of_trl(count: int, output: str, rows_at_once: int = 2) -> tuple[float, str]:
    """With the same image size, quantization and adapters, and without gradient checkpointing."""
    import peft
    import transformers
    import trl
    from datasets import Dataset
    from synthetic import nf4

    from ftmagic.models.device import DTYPES, find_device
    from ftmagic.preflight.planning.precision import best_precision

    device = find_device()
    dtype = DTYPES[precision := best_precision(device)[0]]
    (config := nf4(dtype)).llm_int8_skip_modules = [
        "model.vision_model",
        "model.connector",
        "lm_head",
    ]
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        MODEL,
        quantization_config=config,
        dtype=dtype,
        device_map=device.torch_name,
        use_kernels=False,
    )
    processor = transformers.AutoProcessor.from_pretrained(MODEL, size={"longest_edge": SIZE})
    rows = [
        {"image": each["image"], "prompt": [{"role": "user", "content": QUESTION}]}
        | {"completion": [{"role": "assistant", "content": each["completion"]}]}
        for each in digits(count)
    ]
    arguments = trl.SFTConfig(
        output,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=ROWS_PER_STEP // rows_at_once,
        gradient_checkpointing=False,
        learning_rate=RATE,
        max_length=None,
        seed=SEED,
        use_cpu=device.kind == "cpu",
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        save_strategy="no",
        report_to="none",
    )
    lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=r".*text_model.*_proj")
    trainer = trl.SFTTrainer(
        model, arguments, None, Dataset.from_list(rows), None, processor, peft_config=lora
    )
    started = time.monotonic()
    trainer.train()
    return time.monotonic() - started, f"{rows_at_once} rows at a time"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--at-once", type=int, nargs="+", default=[1, 2, 8], help="for TRL")
    parser.add_argument("--measure", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if (rows := options.measure) is not None:
        with tempfile.TemporaryDirectory() as output:
            about = options.rows, output
            print(json.dumps(of_trl(*about, rows) if rows else of_ftmagic(*about)))
        return
    results = []
    for each in (0, *options.at_once):
        command = [sys.executable, __file__, "--rows", str(options.rows), "--measure", str(each)]
        environ = os.environ | KEEPING_FREED_MEMORY
        done = subprocess.run(command, env=environ, stdout=subprocess.PIPE, text=True, check=True)
        results.append(["TRL" if each else "ftmagic", *json.loads(done.stdout.splitlines()[-1])])
    fastest = min(seconds for _, seconds, _ in results[1:])
    print_table(
        ["Trainer", "With", "Seconds", "Share of the fastest TRL's"],
        [[name, how, f"{each:.0f}", f"{each / fastest:.2f}"] for name, each, how in results],
    )


if __name__ == "__main__":
    main()
