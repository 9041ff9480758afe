# Keys of PEFT 0.4 to 0.22. `known.py` describes the sections.
LoraConfig:
  defaults: {r: 8, lora_alpha: 8}
  read: r lora_alpha lora_dropout target_modules use_rslora use_dora modules_to_save
  no effect:
    It follows from the model: >
      task_type peft_type fan_in_fan_out inference_mode base_model_name_or_path revision
      auto_mapping peft_version runtime_config megatron_core qalora_group_size
  not supported:
    Adapters are LoRA, rsLoRA or DoRA: >
      use_qalora use_bdlora init_lora_weights=true loftq_config eva_config corda_config
      astra_config lora_ga_config velora_config monteclora_config arrow_config kasa_config
      alora_invocation_tokens megatron_config layer_replication lora_bias
    Beside adapters, only `modules_to_save` and `special_tokens` are trained: >
      bias=none trainable_token_indices ensure_weight_tying
    Each of `targets` gets the same adapter, in every layer: >
      layers_to_transform layers_pattern rank_pattern alpha_pattern exclude_modules target_parameters
