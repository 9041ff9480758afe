base_model: example/base
load_in_4bit: true
adapter: qlora
datasets:
  - path: rows.jsonl
    type:
      field_instruction: prompt
      field_output: completion
val_set_size: 0.25
sequence_len: 128
sample_packing: true
lora_r: 4
lora_alpha: 8
lora_target_linear: true
micro_batch_size: 2
gradient_accumulation_steps: 2
num_epochs: 1
optimizer: adamw_bnb_8bit
learning_rate: 0.0002
gradient_checkpointing: true
flash_attention: true
wandb_project:
