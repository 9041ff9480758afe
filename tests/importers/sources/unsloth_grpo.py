"""GRPO with Unsloth. Tests read this, and run only what an import copies from it."""

import re

from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer
from unsloth import FastLanguageModel, is_bfloat16_supported

CONTEXT = 128
RANK = 8
INSTRUCTION = "Name a colour."
VOWEL = re.compile("[aeiou]")

model, tokenizer = FastLanguageModel.from_pretrained(
    model_name="unsloth/Qwen2.5-3B-Instruct",
    max_seq_length=CONTEXT,
    load_in_4bit=True,
    fast_inference=True,
    gpu_memory_utilization=0.6,
)
model = FastLanguageModel.get_peft_model(
    model,
    r=RANK,
    target_modules=["q_proj", "v_proj", "down_proj"],
    lora_alpha=RANK,
    use_gradient_checkpointing="unsloth",
    random_state=3407,
)


def as_a_chat(row):
    turns = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": row["prompt"]}]
    return {"prompt": turns, "answer": row["completion"]}


def questions():
    rows = load_dataset("json", data_files="rows.jsonl", split="train")
    return rows.map(as_a_chat, remove_columns=["completion"])


def has_vowels(completions, **others):
    return [len(VOWEL.findall(each[0]["content"])) / 4 for each in completions]


def starts_alike(completions, answer, **others):
    pairs = zip(completions, answer, strict=True)
    return [len(set(each[0]["content"]) & set(right)) / 2 for each, right in pairs]


dataset = questions()
config = GRPOConfig(
    use_vllm=True,
    learning_rate=5e-6,
    adam_beta2=0.99,
    warmup_ratio=0.1,
    lr_scheduler_type="cosine",
    optim="adamw_8bit",
    bf16=is_bfloat16_supported(),
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_prompt_length=CONTEXT - 8,
    max_completion_length=8,
    max_steps=3,
    report_to="none",
    output_dir="outputs",
)
GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=[has_vowels, starts_alike],
    args=config,
    train_dataset=dataset,
).train()
model.save_lora("saved")
