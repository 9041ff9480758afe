# Keys and defaults of LLaMA-Factory 0.9.5, and keys that it had before. It also takes
# Seq2SeqTrainingArguments. `known.py` describes the sections.
config:
  defaults:
    stage: sft
    finetuning_type: lora
    lora_rank: 8
    lora_target: all
    cutoff_len: 2048
    dataset_dir: data
    pref_loss: sigmoid
    quantization_type: nf4
  read: >
    resize_vocab add_tokens add_special_tokens new_special_tokens use_rslora use_dora
    additional_target early_stopping_steps
    model_name_or_path model_revision trust_remote_code stage finetuning_type lora_rank lora_alpha
    lora_dropout lora_target quantization_bit quantization_method quantization_type
    double_quantization disable_gradient_checkpointing use_unsloth_gc dataset eval_dataset
    dataset_dir max_samples val_size cutoff_len train_on_prompt mask_history packing neat_packing
    default_system enable_thinking pref_beta pref_loss pref_ftx dpo_label_smoothing ld_alpha
    kto_chosen_weight kto_rejected_weight ray_num_workers export_dir image_max_pixels
    freeze_vision_tower
  auto:
    The model's own chat template is used, and the panel shows rows in it: >
      template tool_format preserve_thinking
    The attention that this device has is used: flash_attn
    The device decides, and takes bf16 only where it is native: >
      pure_bf16 upcast_layernorm upcast_lmhead_output fp8 fp8_backend
      fp8_enable_fsdp_float8_all_gather
    The fast path saves this time and memory, and its gradients are checked: >
      use_unsloth enable_liger_kernel use_v1_kernels
    The whole model goes on the device that trains: >
      low_cpu_mem_usage offload_folder quantization_device_map use_kt kt_weight_path
      kt_expert_checkpoint_path
    One device is planned for. If the model outgrows it, set `devices` and `strategy`: >
      use_mca use_hyper_parallel hyper_parallel_args ray_init_kwargs ray_run_name ray_storage_path
      resources_per_worker placement_strategy master_addr master_port
  no effect:
    Checkpointing is never reentrant, which gives the same gradients: use_reentrant_gc
    A token belongs in `HF_TOKEN`, and never in a recipe: hf_hub_token ms_hub_token om_hub_token
    The Hub's variables say where downloads go: cache_dir
    ftmagic prepares and orders the rows: >
      overwrite_cache preprocessing_batch_size preprocessing_num_workers tokenized_path
      data_shared_file_system ignore_pad_token_for_loss use_fast_tokenizer
    The rows are copied into the run. `limit` in `data` takes fewer: streaming buffer_size
    The panel and the live view show this: >
      plot_loss print_param_status include_effective_tokens_per_second
    Evaluation rows are scored by their loss. `run.compare()` gives answers: >
      eval_num_beams eval_on_each_dataset compute_accuracy
    Runs are tracked in MLflow: >
      use_swanlab swanlab_project swanlab_workspace swanlab_run_name swanlab_mode swanlab_api_key
      swanlab_logdir swanlab_lark_webhook_url swanlab_lark_secret enable_torch_profiler
      profiler_output_dir profiler_wait_steps profiler_warmup_steps profiler_active_steps
      profiler_repeat profiler_record_shapes profiler_profile_memory profiler_with_stack
      profile_modules
    It is for chatting or exporting, and not for training: >
      infer_backend infer_dtype use_kv_cache do_sample temperature top_p top_k num_beams max_length
      max_new_tokens repetition_penalty length_penalty skip_special_tokens export_size export_device
      export_quantization_bit export_quantization_dataset export_quantization_nsamples
      export_quantization_maxlen export_legacy_format export_hub_model_id vllm_maxlen vllm_gpu_util
      vllm_enforce_eager vllm_max_lora_rank vllm_config sglang_maxlen sglang_mem_fraction
      sglang_tp_size sglang_config sglang_lora_backend
    "`image_size` and `lora.vision` say how images are read. No video or audio is trained on": >
      image_min_pixels image_do_pan_and_scan image_resolution crop_to_patches
      video_max_pixels video_min_pixels video_fps video_maxlen video_resolution use_audio_in_video
      audio_sampling_rate media_dir visual_inputs freeze_multi_modal_projector
    It only tunes a feature that ftmagic lacks: >
      adapter_folder create_new_adapter init_special_tokens interleave_probs loraplus_lr_embedding
      pissa_iter pissa_convert freeze_trainable_layers freeze_trainable_modules freeze_extra_modules
      module_dropout oft_rank oft_block_size oft_target
      simpo_gamma ppo_buffer_size ppo_epochs ppo_score_norm ppo_target ppo_whiten_rewards
      reward_model reward_model_adapters reward_model_quantization_bit reward_model_type
      ref_model_quantization_bit galore_target galore_rank galore_update_interval galore_scale
      galore_proj_type galore_layerwise apollo_target apollo_rank apollo_update_interval apollo_scale
      apollo_proj apollo_proj_type apollo_scale_type apollo_layerwise apollo_scale_front badam_mode
      badam_start_block badam_switch_mode badam_switch_interval badam_update_ratio badam_mask_mode
      badam_verbose asft_alpha eaft_alpha kt_lora_expert_num kt_lora_expert_intermediate_size
  not supported:
    Merge that adapter into its base, and give the result as `model`: adapter_name_or_path
    List the tokens to add in `special_tokens`: split_special_tokens new_special_tokens_config
    The model is loaded as it was published: >
      rope_scaling shift_attn mixture_of_depths train_from_scratch use_llama_pro moe_aux_loss_coef
    Adapters are LoRA, rsLoRA or DoRA: pissa_init loraplus_lr_ratio kt_use_lora_experts
    AdamW trains, or another of transformers' by `optim` under `trainer`: >
      use_galore use_apollo use_badam use_adam_mini use_muon
    The loss is the method's usual one: use_dft_loss use_asft_loss use_eaft_loss pref_bco_weight
    The reference is the model that the run begins with: ref_model ref_model_adapters
    The rows of all sources are shuffled together: mix_strategy=concat disable_shuffling
    Only text is trained on: freeze_language_model
  invented:
    use_gradient_checkpointing: >
      That is Unsloth's name. LLaMA-Factory checkpoints unless `disable_gradient_checkpointing` is set,
      and offloads with `use_unsloth_gc`. Here the key is `checkpointing`
    gradient_checkpointing_layers: >
      LLaMA-Factory cannot choose layers. You probably meant to checkpoint only those, which here is
      `checkpointing: VALUE`
    use_flash_attention: You probably meant `flash_attn`
    flash_attention: You probably meant `flash_attn`
    load_in_4bit: "You probably meant `quantization_bit: 4`, which here is `quantization: 4bit`"
    max_seq_length: You probably meant `cutoff_len`, which here is `max_length`

dataset:
  read: hf_hub_url file_name subset split num_samples columns tags
  no effect:
    The shape is told from the columns: formatting ranking file_sha1
    Data sets come from the Hugging Face Hub: ms_hub_url om_hub_url
  not supported:
    Download those rows, and name the files in `data`: folder script_url cloud_file_name
