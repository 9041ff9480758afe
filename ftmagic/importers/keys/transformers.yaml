# Keys of transformers 4.30 to 5.27. `known.py` describes the sections.
TrainingArguments:
  defaults:
    per_device_train_batch_size: 8
    gradient_accumulation_steps: 1
    learning_rate: 5.0e-5
    num_train_epochs: 3
  read: >
    per_device_train_batch_size per_gpu_train_batch_size gradient_accumulation_steps learning_rate
    num_train_epochs max_steps seed warmup_steps warmup_ratio optim adafactor report_to
    gradient_checkpointing activation_checkpointing load_best_model_at_end
  under trainer: >
    lr_scheduler_type lr_scheduler_kwargs weight_decay adam_beta1 adam_beta2 adam_epsilon optim_args
    max_grad_norm label_smoothing_factor neftune_noise_alpha
  auto:
    The device decides, and takes bf16 only where it is native: >
      bf16 fp16 tf32 bf16_full_eval fp16_full_eval fp16_opt_level fp16_backend half_precision_backend
    One device is planned for. If the model outgrows it, set `devices` and `strategy`: >
      deepspeed fsdp fsdp_config fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap
      parallelism_config accelerator_config sharded_ddp
    The best device here is used: use_cpu no_cuda use_mps_device
    Gradient accumulation takes the largest micro-batches that fit: >
      auto_find_batch_size per_device_eval_batch_size per_gpu_eval_batch_size eval_accumulation_steps
      torch_empty_cache_steps
    The fast path saves this time and memory, and its gradients are checked: >
      use_liger_kernel use_liger liger_kernel_config torch_compile torch_compile_backend
      torch_compile_mode torchdynamo
    Rows are shuffled, and the fast path does without padding: >
      group_by_length train_sampling_strategy length_column_name
    Runs are kept in a folder that suits the host. `output` names another: output_dir
    A checkpoint is saved every five minutes. `save_every` changes that: >
      save_strategy save_steps save_total_limit save_only_model save_safetensors save_on_each_node
      enable_jit_checkpoint
    Any evaluation rows are scored at the start and at least five times in the run: >
      eval_strategy evaluation_strategy eval_steps eval_delay eval_on_start do_eval
  no effect:
    Every step is recorded: >
      logging_strategy logging_steps logging_first_step logging_dir logging_nan_inf_filter log_level
      log_level_replica log_on_each_node disable_tqdm include_num_input_tokens_seen
      include_tokens_per_second skip_memory_metrics debug
    Running the cell again resumes: >
      resume_from_checkpoint overwrite_output_dir ignore_data_skip
      restore_callback_states_from_checkpoint
    ftmagic starts and joins the processes: >
      local_rank ddp_backend ddp_timeout ddp_find_unused_parameters ddp_bucket_cap_mb
      ddp_broadcast_buffers ddp_static_graph average_tokens_across_devices dispatch_batches
      split_batches mp_parameters ray_scope tpu_num_cores tpu_metrics_debug
    ftmagic prepares and orders the rows: >
      dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
      dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
      remove_unused_columns label_names data_seed full_determinism past_index
    Evaluation rows are scored by their loss. `run.compare()` gives answers: >
      do_predict prediction_loss_only eval_do_concat_batches eval_use_gather_object
      include_for_metrics include_inputs_for_metrics batch_eval_metrics use_legacy_prediction_loop
      jit_mode_eval metric_for_best_model greater_is_better
    Checkpointing is never reentrant, which gives the same gradients: >
      gradient_checkpointing_kwargs activation_checkpointing_kwargs
    The cache is off in training, and on afterwards: use_cache
    The cell trains: do_train
    The cell's first line names the run: run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
    A token belongs in `HF_TOKEN`, and never in a recipe: hub_token push_to_hub_token
    Nothing is uploaded. `run.export` writes a folder that can be: >
      push_to_hub hub_model_id hub_strategy hub_private_repo hub_always_push hub_revision
      push_to_hub_model_id push_to_hub_organization
  not supported:
    An epoch's last step is kept, even if it is short: dataloader_drop_last
    One optimizer trains all weights: optim_target_modules

Seq2SeqTrainingArguments:
  no effect:
    Evaluation rows are scored by their loss. `run.compare()` gives answers: >
      sortish_sampler predict_with_generate generation_max_length generation_num_beams
      generation_config

from_pretrained:
  read: >
    pretrained_model_name_or_path revision trust_remote_code quantization_config load_in_4bit
    load_in_8bit
  auto:
    The device decides, and takes bf16 only where it is native: dtype torch_dtype
    The whole model goes on the device that trains: >
      device_map max_memory offload_folder offload_state_dict low_cpu_mem_usage tp_plan
    The attention that this device has is used: >
      attn_implementation _attn_implementation use_flash_attention_2 use_kernels
  no effect:
    A token belongs in `HF_TOKEN`, and never in a recipe: token use_auth_token
    The Hub's variables say where downloads go: cache_dir force_download local_files_only resume_download proxies
    The cache is off in training, and on afterwards: use_cache
    It changes nothing that is learnt: use_safetensors return_dict pretraining_tp weights_only
  not supported:
    The model is loaded as it was published: config subfolder variant gguf_file rope_scaling state_dict
  others:
    not supported: It would change the model's config, and the model is loaded as it was published
  invented:
    gpu_memory_utilization: It is an argument of Unsloth's loader, and only for vLLM

BitsAndBytesConfig:
  defaults: {bnb_4bit_quant_type: fp4}
  read: load_in_4bit load_in_8bit bnb_4bit_quant_type bnb_4bit_use_double_quant
  auto:
    The device decides, and takes bf16 only where it is native: >
      bnb_4bit_compute_dtype bnb_4bit_quant_storage
  no effect:
    The whole model goes on the device that trains: llm_int8_enable_fp32_cpu_offload
  not supported:
    All layers but the head are quantized, at the library's defaults: >
      llm_int8_threshold=6.0 llm_int8_skip_modules llm_int8_has_fp16_weight

Trainer:
  read: model args train_dataset eval_dataset tokenizer processing_class data_collator callbacks
  not supported:
    "`metrics` takes functions of the answers' texts": compute_metrics preprocess_logits_for_metrics
    A recipe has no place for it. `%%finetune --python` runs the script as it is: >
      compute_loss_func optimizers optimizer_cls_and_kwargs model_init
