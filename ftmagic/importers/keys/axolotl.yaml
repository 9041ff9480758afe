# Keys and defaults of Axolotl 0.21, and keys that it had before. `known.py` describes the sections.
config:
  names:
    per_device_train_batch_size: micro_batch_size
    num_train_epochs: num_epochs
    lr_scheduler_type: lr_scheduler
    optim: optimizer
    model_name_or_path: base_model
    max_length: sequence_len
    packing: sample_packing
  defaults:
    micro_batch_size: 1
    gradient_accumulation_steps: 1
    num_epochs: 1
    sequence_len: 512
    lr_scheduler: cosine
    warmup_ratio: 0.03
  read: >
    load_best_model_at_end early_stopping_patience image_size use_tensorboard use_wandb wandb_project
    base_model revision_of_model model_revision trust_remote_code rl reward_model
    process_reward_model diffusion_lm adapter load_in_4bit load_in_8bit lora_r lora_alpha
    lora_dropout lora_target_modules lora_target_linear datasets test_datasets pretraining_dataset
    val_set_size sequence_len sample_packing train_on_inputs default_system_message
    chat_template_kwargs micro_batch_size gradient_accumulation_steps batch_size world_size
    num_epochs max_steps learning_rate seed warmup_steps warmup_ratio optimizer
    gradient_checkpointing activation_offloading use_mlflow trl rl_beta dpo_beta dpo_loss_type
    dpo_loss_weights dpo_label_smoothing dpo_use_weighting dpo_ld_alpha precompute_ref_log_probs
    kto_desirable_weight kto_undesirable_weight special_tokens tokens
    peft_use_rslora peft_use_dora lora_modules_to_save
  under trainer: >
    lr_scheduler lr_scheduler_kwargs weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm
    neftune_noise_alpha
  auto:
    The device decides, and takes bf16 only where it is native: >
      bf16 fp16 tf32 bfloat16 float16 float32 fp8 fp8_config fp8_enable_fsdp_float8_all_gather
      fp32_norms fp32_norm_classes embeddings_skip_upcast lora_fp32_gradients
      peft_autocast_adapter_dtype
    The attention that this device has is used: >
      attn_implementation flash_attention xformers_attention sdp_attention flex_attention
      flex_attn_compile_kwargs sage_attention eager_attention flash_optimum gemma4_hybrid_attn_impl
      large_head_attention flash_attn_d512 sdpa_varlen fused_attn_kernel experts_implementation
    The fast path saves this time and memory, and its gradients are checked: >
      flash_attn_cross_entropy flash_attn_rms_norm flash_attn_fuse_qkv flash_attn_fuse_mlp
      lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_embedding_kernel chunked_cross_entropy
      chunked_cross_entropy_num_chunks cut_cross_entropy liger_rope liger_rms_norm liger_layer_norm
      liger_glu_activation liger_swiglu liger_cross_entropy liger_fused_linear_cross_entropy
      unsloth_lora_mlp unsloth_lora_qkv unsloth_lora_o unsloth_cross_entropy_loss unsloth_rms_norm
      unsloth_rope tiled_mlp tiled_mlp_num_shards tiled_mlp_use_original_mlp use_kernels
      torch_compile torch_compile_backend torch_compile_mode torch_compile_regional
      torch_compile_options dpo_use_liger_kernel dpo_use_logits_to_keep llama4_linearized_experts
    Rows are shuffled, and the fast path does without padding: >
      group_by_length pad_to_sequence_len pad_to_multiple_of batch_flattening dpo_padding_free
    One device is planned for. If the model outgrows it, set `devices` and `strategy`: >
      deepspeed deepcompile fsdp fsdp_config fsdp_version fsdp_final_state_dict_type dp_shard_size
      dp_replicate_size sequence_parallel_degree context_parallel_size heads_k_stride ring_attn_func
      tensor_parallel_size accelerator_config qlora_sharded_model_loading use_ray ray_run_name
      ray_num_workers resources_per_worker
    The whole model goes on the device that trains: >
      device device_map max_memory gpu_memory_limit low_cpu_mem_usage lora_on_cpu layer_offloading
      ple_cpu_offload experimental_skip_move_to_device nf4_backend
    Gradient accumulation takes the largest micro-batches that fit: >
      eval_batch_size auto_find_batch_size selective_checkpointing gc_steps gc_collect_steps
      torch_empty_cache_steps
    The model's own chat template is used, and the panel shows rows in it: chat_template eot_tokens
    Runs are kept in a folder that suits the host. `output` names another: output_dir
    A checkpoint is saved every five minutes. `save_every` changes that: >
      save_steps saves_per_epoch save_strategy save_total_limit save_first_step save_only_model
      save_safetensors dynamic_checkpoint
    Any evaluation rows are scored at the start and five times in the run: >
      eval_steps evals_per_epoch eval_strategy evaluation_strategy eval_on_start
    The watchdog stops a run whose numbers break: loss_watchdog_threshold loss_watchdog_patience
    transformers samples the completions. `use_vllm` under `trainer` turns vLLM on: vllm
  no effect:
    It follows from the model: >
      model_type type_of_model base_model_config cls_model_config tokenizer_type tokenizer_use_fast
      tokenizer_legacy tokenizer_use_mistral_common tokenizer_save_jinja_files lora_fan_in_fan_out
      is_falcon_derived_model is_llama_derived_model is_mistral_derived_model is_qwen_derived_model
    Every step is recorded: >
      logging_steps logging_nan_inf_filter include_tokens_per_second include_tkps profiler_steps
      profiler_steps_start sync_profiler_steps sync_profiler_start_step debug strict
    "`tracking` chooses the tracker, which its own variables set up": >
      mlflow_tracking_uri mlflow_experiment_name mlflow_run_name hf_mlflow_log_artifacts
      wandb_name wandb_run_id wandb_mode wandb_entity
      wandb_watch wandb_log_model use_comet comet_api_key comet_workspace comet_project_name
      comet_experiment_key comet_mode comet_online comet_experiment_config use_trackio
      trackio_project_name trackio_run_name trackio_space_id use_otel_metrics otel_metrics_host
      otel_metrics_port
    Running the cell again resumes: resume_from_checkpoint auto_resume_from_checkpoints
    Checkpointing is never reentrant, which gives the same gradients: gradient_checkpointing_kwargs
    ftmagic starts and joins the processes: >
      local_rank ddp ddp_timeout ddp_bucket_cap_mb ddp_broadcast_buffers ddp_find_unused_parameters
    ftmagic prepares and orders the rows: >
      dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory
      skip_prepare_dataset num_dataset_shards_to_save shuffle_before_merging_datasets
      dataloader_pin_memory dataloader_num_workers dataloader_prefetch_factor remove_unused_columns
      full_determinism is_preprocess preprocess_iterable total_num_tokens total_supervised_tokens
      axolotl_config_path eval_sequence_len max_prompt_len
    Rows are not packed: >
      eval_sample_packing sample_packing_group_size sample_packing_bin_size
      sample_packing_sequentially sample_packing_mp_start_method sample_packing_eff_est
      multipack_real_batches max_packed_sequence_len fa_varlen_kwargs_in_collator
      pretrain_multipack_buffer_size pretrain_multipack_attn pretraining_sample_concatenation
    The rows are copied into the run. `limit` in `data` takes fewer: streaming streaming_multipack_buffer_size
    Evaluation rows are scored by their loss. `run.compare()` gives answers: >
      do_causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_dataset bench_split
      metric_for_best_model greater_is_better eval_table_size eval_max_new_tokens
      eval_table_max_new_tokens dpo_generate_during_eval generate_samples num_generation_samples
      generation_max_new_tokens generation_temperature generation_top_p generation_top_k
      generation_prompt_ratio generation_do_sample
    Nothing is uploaded. `run.export` writes a folder that can be: >
      hub_model_id hub_strategy hub_revision push_dataset_to_hub export merge_lora merge_method
    A token belongs in `HF_TOKEN`, and never in a recipe: hf_use_auth_token
    It is for chatting or exporting, and not for training: >
      gradio_title gradio_share gradio_server_name gradio_server_port gradio_max_new_tokens
      gradio_temperature
    "`image_size` and `lora.vision` say how images are read. No video or audio is trained on": >
      processor_type processor_kwargs image_resize_algorithm role_boundaries
      freeze_mm_modules
    It only tunes a feature that ftmagic lacks: >
      orpo_alpha simpo_gamma cpo_alpha ebft num_labels
      center_rewards_coefficient loraplus_lr_embedding mean_resizing_embeddings eaft_alpha eaft_k
      scaling_softmax_factor scaling_softmax_bias pose_split_on_token_ids pose_max_context_len
      pose_num_chunks label_balance_window_optim_steps relora_prune_ratio relora_prune_method
      relora_cpu_offload relora_warmup_steps relora_anneal_steps jagged_restart_warmup_steps
      jagged_restart_anneal_steps lisa_step_interval lisa_layers_attribute lr_div_factor
      adam_epsilon2 adam_beta3 dion_lr dion_momentum dion_rank_fraction dion_rank_multiple_of
      qgalore_rank qgalore_update_proj_gap qgalore_scale qgalore_proj_type qgalore_proj_quant
      qgalore_proj_bits qgalore_proj_group_size qgalore_cos_threshold qgalore_gamma_proj
      qgalore_queue_size mixlora_num_experts mixlora_top_k mixlora_router_aux_loss_coef
      mixlora_router_init_range mixlora_jitter_noise mixlora_expert_lora_r mixlora_expert_lora_alpha
      mixlora_expert_lora_dropout model_quantization_config_kwargs nvfp4_merge_aware torchdistx_path
  not supported:
    Merge that adapter into its base, and give the result as `model`: lora_model_dir
    List the tokens to add or to train in `special_tokens`: >
      added_tokens_overrides resize_token_embeddings_to_32x shrink_embeddings
      fix_untrained_tokens tokenizer_config
    The model is loaded as it was published: >
      overrides_of_model_config overrides_of_model_kwargs model_config model_kwargs rope_scaling
      reinit_weights scaling_softmax s2_attention use_pose
    Save it as a `.jinja` file, and name that as `chat_template`: chat_template_jinja
    Frozen weights are in 4, 8 or 16 bits, by bitsandbytes: >
      gptq qat quantization quantize_moe_experts model_quantization_config use_onebitllms
      bnb_config_kwargs
    Adapters are LoRA, rsLoRA or DoRA: >
      peft peft_layer_replication peft_init_lora_weights=true loraplus_lr_ratio relora
      relora_steps jagged_restart_steps
    Beside adapters, only `modules_to_save` and `special_tokens` are trained: >
      peft_trainable_token_indices peft_ensure_weight_tying unfrozen_parameters
      lisa_n_layers
    Each of `targets` gets the same adapter, in every layer: >
      lora_target_parameters lora_rank_pattern lora_alpha_pattern peft_layers_to_transform
      peft_layers_pattern
    One rate trains all weights, on one of transformers' schedules: >
      embedding_lr embedding_lr_scale lr_groups lr_quadratic_warmup cosine_min_lr_ratio
      cosine_constant_lr_ratio optim_args optim_target_modules
    The loss is the method's usual one: >
      use_eaft use_dft rpo_alpha dpo_norm_loss noisy_embedding_alpha
    The rows of all sources are shuffled together: >
      shuffle_merged_datasets=true curriculum_sampling balance_labels
    Every row is used. Remove the others beforehand: >
      dataset_shard_num dataset_shard_idx dataset_exact_deduplication min_sample_len
    A long row keeps its start: excess_length_strategy=truncate
    An epoch's last step is kept, even if it is short: dataloader_drop_last
    Plugins are not loaded. The fast path stands in for those that only save time: plugins trainer_cls
  others:
    not a key: Unless one of its plugins adds it, Axolotl does not read it

# Under `trl`, beside the keys of TRL's own config.
trl:
  auto:
    transformers samples the completions. `use_vllm` under `trainer` turns vLLM on: >
      use_data_producer async_prefetch prefetch_depth vllm_sync_interval vllm_lora_sync
      streaming_partial_batch streaming_min_groups reward_num_workers skip_zero_advantage_batches
  not supported:
    Each step samples its own completions, and learns from them once: >
      replay_buffer_size replay_recompute_logps reroll_start_fraction reroll_max_groups

dataset:
  read: >
    path name split train_on_split data_files type field text_column field_messages field_tools
    field_chosen field_rejected
  auto:
    The model's own chat template is used, and the panel shows rows in it: >
      chat_template conversation field_thinking template_thinking_key split_thinking
  no effect:
    A file's ending tells its kind: ds_type
    Turns are read as `role` and `content`, or as `from` and `value`: >
      message_field_role message_field_content message_property_mappings roles field_human
      field_model
    No code comes with the rows: trust_remote_code
    ftmagic prepares and orders the rows: preprocess_shards
  not supported:
    Each answer is learnt, with its stop token. `train_on` changes which: >
      roles_to_train=assistant|gpt train_on_eos=turn train_on_eot=turn message_field_training
      message_field_training_detail
    Every row of the split is used. `limit` in `data` takes fewer: shards shards_idx skip weight
    Save it as a `.jinja` file, and name that as `chat_template`: chat_template_jinja
    The rows are used as they are now: >
      revision input_transform input_format drop_system_message logprobs_field temperature

type:
  read: >
    system_prompt field_system field_instruction field_prompt field_input field_output field_chosen
    field_rejected field_completion field_label
  no effect:
    It only says which of the keys follow: field
  not supported:
    The columns become turns in the model's own template: >
      system_format format no_input_format prompt_format chosen_format rejected_format
      completion_format
