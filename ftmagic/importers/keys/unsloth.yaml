# Keys and defaults of Unsloth 2026.10, and keys that it had before. `known.py` describes the sections.
from_pretrained:
  defaults: {load_in_4bit: true, max_seq_length: 2048}
  read: model_name max_seq_length load_in_16bit full_finetuning use_gradient_checkpointing
  auto:
    transformers samples the completions. `use_vllm` under `trainer` turns vLLM on: >
      fast_inference gpu_memory_utilization float8_kv_cache max_lora_rank disable_log_stats
    The fast path saves this time and memory, and its gradients are checked: >
      unsloth_tiled_mlp unsloth_force_compile fullgraph offload_embedding return_logits
      device_map_planner_kwargs float32_mixed_precision
  no effect:
    The model and its tokenizer are loaded as they were published: >
      fix_tokenizer use_exact_model_name text_only auto_model
    "`seed` also fixes how the adapters start": random_state
  not supported:
    Frozen weights are in 4, 8 or 16 bits: load_in_fp8 qat_scheme
    The vocabulary stays the model's own: resize_model_vocab

get_peft_model:
  defaults:
    r: 16
    lora_alpha: 16
    target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
    use_gradient_checkpointing: unsloth
  read: model use_gradient_checkpointing finetune_vision_layers
  auto:
    The plan says what stays on the device: offload_layers checkpoint_skip_layers temporary_location
  no effect:
    "`seed` also fixes how the adapters start": random_state
    Unsloth no longer reads it here: max_seq_length
    No audio is trained on: finetune_audio_layers
  not supported:
    Frozen weights are in 4, 8 or 16 bits: qat_scheme
    Each of `targets` gets the same adapter, in every layer: >
      finetune_last_n_layers finetune_language_layers=true finetune_attention_modules=true
      finetune_mlp_modules=true
  invented:
    gpu_memory_utilization: It belongs to `from_pretrained`, and only vLLM reads it

# What importing Unsloth does to TRL's configs.
config:
  defaults:
    per_device_train_batch_size: 4
    gradient_accumulation_steps: 2
    learning_rate: 5.0e-5
    weight_decay: 0.001
    warmup_ratio: 0.1
    optim: adamw_8bit
    seed: 3407
  auto:
    The fast path saves this time and memory, and its gradients are checked: >
      unsloth_num_chunks unsloth_logit_chunk_multiplier unsloth_grpo_mini_batch
  not supported:
    One rate trains all weights: embedding_learning_rate
    Set `temperature`, `top_p` and `min_p` under `trainer`: vllm_sampling_params
