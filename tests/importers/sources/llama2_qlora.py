"""QLoRA as it was written in 2023. Tests read this, and nothing runs it."""

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainingArguments
from trl import SFTTrainer

base_name = "meta-llama/Llama-2-7b-hf"
in_four_bits = True
rank = 64
max_steps = -1

dialogues = load_dataset("example/dialogues", split="train")
held_out = load_dataset("example/dialogues", split="test")

bits = BitsAndBytesConfig(
    load_in_4bit=in_four_bits,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_compute_dtype=torch.float16,
    bnb_4bit_use_double_quant=False,
)
model = AutoModelForCausalLM.from_pretrained(
    base_name, quantization_config=bits, device_map={"": 0}, trust_remote_code=True
)
model.config.use_cache = False
tokenizer = AutoTokenizer.from_pretrained(base_name)
tokenizer.pad_token = tokenizer.eos_token

arguments = TrainingArguments(
    output_dir="./results",
    num_train_epochs=1,
    max_steps=max_steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    evaluation_strategy="steps",
    optim="paged_adamw_32bit",
    learning_rate=2e-4,
    weight_decay=0.001,
    max_grad_norm=0.3,
    warmup_ratio=0.03,
    lr_scheduler_type="cosine",
    group_by_length=True,
    fp16=True,
    logging_steps=25,
    report_to="tensorboard",
)
trainer = SFTTrainer(
    model=model,
    args=arguments,
    train_dataset=dialogues,
    eval_dataset=held_out,
    peft_config=LoraConfig(r=rank, lora_alpha=rank // 4, lora_dropout=0.1, task_type="CAUSAL_LM"),
    tokenizer=tokenizer,
    dataset_text_field="text",
    max_seq_length=200,
    packing=False,
)
trainer.train()
