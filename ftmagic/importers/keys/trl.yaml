# Keys of TRL 0.4 to 1.20. Older trainers took their config's keys themselves.
# `known.py` describes the sections.
every:
  read: peft_config quantization_config model_init_kwargs trust_remote_code activation_offloading
  under trainer: router_aux_loss_coef
  auto:
    The fast path does without padding: padding_free pad_to_multiple_of
  no effect:
    ftmagic prepares and orders the rows: >
      dataset_num_proc dataset_batch_size dataset_kwargs shuffle_dataset
    Padding is masked, so its token does not matter: pad_token padding_value label_pad_token_id
  not supported:
    A long row keeps its start: truncation_mode=keep_start

sft:
  defaults: {learning_rate: 2.0e-5, max_length: 1024}
  read: >
    max_length max_seq_length dataset_text_field formatting_func packing completion_only_loss
    assistant_only_loss chat_template_path
  no effect:
    Rows are not packed: packing_strategy eval_packing num_of_sequences chars_per_token infinite
  not supported:
    The loss is the cross-entropy: loss_type=nll|chunked_nll
    The stop token is the one on which the chat template ends an answer: eos_token

dpo:
  defaults: {learning_rate: 1.0e-6, max_length: 1024}
  read: max_length loss_type ref_model
  under trainer: >
    beta loss_weights label_smoothing ld_alpha use_weighting discopop_tau f_divergence_type
    f_alpha_divergence_coef disable_dropout precompute_ref_log_probs
  auto:
    The fast path saves this time and memory, and its gradients are checked: >
      precompute_ref_batch_size use_logits_to_keep use_num_logits_to_keep use_liger_loss
  no effect:
    The reference is the model that the run begins with: >
      ref_model_init_kwargs model_adapter_name ref_adapter_name force_use_ref_model
      ref_model_mixup_alpha ref_model_sync_steps
    Evaluation rows are scored by their loss. `run.compare()` gives answers: generate_during_eval
  not supported:
    Only `max_length` cuts, over prompt and answer together: >
      max_prompt_length max_completion_length max_target_length
    The reference is the model that the run begins with: sync_ref_model reference_free
    TRL now takes `loss_type` as `[sigmoid, sft]`, with `loss_weights`: rpo_alpha
    The model must be a causal one: is_encoder_decoder

kto:
  defaults: {learning_rate: 1.0e-6, max_length: 1024}
  read: max_length loss_type ref_model
  under trainer: beta desirable_weight undesirable_weight disable_dropout precompute_ref_log_probs
  auto:
    The fast path saves this time and memory, and its gradients are checked: >
      precompute_ref_batch_size use_liger_loss
  no effect:
    The reference is the model that the run begins with: >
      ref_model_init_kwargs model_adapter_name ref_adapter_name ref_model_mixup_alpha
      ref_model_sync_steps
    Evaluation rows are scored by their loss. `run.compare()` gives answers: generate_during_eval
    The KL term pairs the rows of each step, in whatever order they come: train_sampling_strategy
  not supported:
    Only `max_length` cuts, over prompt and answer together: max_prompt_length max_completion_length
    The reference is the model that the run begins with: sync_ref_model
    The model must be a causal one: is_encoder_decoder

grpo:
  defaults: {learning_rate: 1.0e-6, num_generations: 8, max_completion_length: 512}
  read: reward_funcs chat_template_kwargs
  under trainer: >
    num_generations num_generations_eval max_completion_length beta loss_type temperature top_p
    top_k min_p repetition_penalty generation_kwargs epsilon epsilon_high delta reward_weights
    scale_rewards importance_sampling_level multi_objective_aggregation mask_truncated_completions
    top_entropy_quantile entropy_coef use_adaptive_entropy entropy_coef_min entropy_coef_max
    entropy_coef_delta entropy_target sapo_temperature_neg sapo_temperature_pos vespo_k_pos
    vespo_lambda_pos vespo_k_neg vespo_lambda_neg off_policy_mask_threshold use_bias_correction_kl
    disable_dropout cast_lm_head_to_fp32
  auto:
    transformers samples the completions. `use_vllm` under `trainer` turns vLLM on: >
      use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host
      vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization
      vllm_max_model_length vllm_max_model_len vllm_tensor_parallel_size vllm_device vllm_dtype
      vllm_enable_prefix_caching vllm_importance_sampling_correction vllm_importance_sampling_mode
      vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
      vllm_importance_sampling_cap cache_implementation use_transformers_paged
      use_transformers_continuous_batching transformers_continuous_batching_config
      ds3_gather_for_generation use_liger_loss
  no effect:
    The live view shows completions: >
      log_completions log_multimodal num_completions_to_print log_unique_prompts
      wandb_log_unique_prompts log_completions_hub_repo
    The reference is the model that the run begins with: ref_model_mixup_alpha ref_model_sync_steps
  not supported:
    Prompts are not cut. Remove any that are too long: max_prompt_length
    Each step samples its own completions, and learns from them once: >
      generation_batch_size steps_per_generation num_iterations=1
    The reference is the model that the run begins with: sync_ref_model
    A completion is one free answer, scored by functions: >
      vllm_structured_outputs_regex vllm_guided_decoding_regex tools max_tool_calling_iterations
      rollout_func environment_factory reward_processing_classes reward_model_name_or_path

command:
  defaults:
    {lora_r: 16, lora_alpha: 32, lora_dropout: 0.05, bnb_4bit_quant_type: nf4, dataset_test_split: test}
  read: >
    model_name_or_path model_revision use_peft lora_r lora_alpha lora_dropout lora_target_modules
    use_rslora use_dora lora_modules_to_save
    load_in_4bit load_in_8bit bnb_4bit_quant_type use_bnb_nested_quant dataset_name dataset_config
    dataset_train_split dataset_test_split datasets test_split_size num_processes
  auto:
    The device decides, and takes bf16 only where it is native: >
      dtype torch_dtype bnb_4bit_quant_storage mixed_precision
    The attention that this device has is used: attn_implementation
    One device is planned for. If the model outgrows it, set `devices` and `strategy`: >
      accelerate_config num_machines
  no effect:
    It follows from the model: lora_task_type ignore_bias_buffers
    The rows are copied into the run. `limit` in `data` takes fewer: dataset_streaming streaming
    Checkpointing is never reentrant, which gives the same gradients: gradient_checkpointing_use_reentrant
  not supported:
    For a mixture's experts, set `experts` under `lora`: lora_target_parameters
    A recipe sets no variables. Set them before it runs: env

dataset:
  read: path name split data_files
  no effect:
    Columns that play no role are left alone: columns
  not supported:
    Every row of the split is used. `limit` in `data` takes fewer: data_dir fraction
