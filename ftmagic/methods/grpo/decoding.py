"""Completions as `run.generate` samples them: a prompt is read once, and a finished row leaves."""

import sys
from contextlib import nullcontext

import torch
from trl import GRPOConfig, GRPOTrainer

from ftmagic.engine.fastpath.lora import readied_for_decoding
from ftmagic.models.decoding import widest_padding
from ftmagic.models.device import DTYPES
from ftmagic.serving.decoding import BatchLimits, Decoder
from ftmagic.serving.samplers import Generation, Sampling, refuse_broken

_LEFT_TO_TRL = (
    "top_k",
    "min_p",
    "generation_kwargs",
    "cache_implementation",
    "use_transformers_continuous_batching",
)


def can_decode(args: GRPOConfig) -> bool:
    return args.repetition_penalty == 1 and not any(getattr(args, name) for name in _LEFT_TO_TRL)


def decode(trainer: GRPOTrainer, prompt_ids: list[list[int]]) -> list[list[int]]:
    context = getattr(trainer.architecture.text_config, "max_position_embeddings", None)
    most, plan = trainer.max_completion_length, trainer.plan
    rooms = (min(most, context - len(ids)) if context else most for ids in prompt_ids)
    generations = [
        Generation(ids, max(max_new_tokens, 1))
        for ids, max_new_tokens in zip(prompt_ids, rooms, strict=True)
    ]
    seed = int(torch.randint(sys.maxsize, ()))
    sampler = Sampling(trainer.eos_token_ids, trainer.temperature, trainer.args.top_p, seed)
    size, has_room = (
        BatchLimits(widest_padding(trainer.model, context), plan.sampled_at_once, sys.maxsize),
        plan.dequantizes_to_sample,
    )
    readied = readied_for_decoding(trainer.model, DTYPES[plan.precision])
    decoder = Decoder(trainer.model, trainer.processing_class.pad_token_id, context, size, sampler)
    with torch.no_grad(), readied if has_room else nullcontext(), trainer.accelerator.autocast():
        decoder.finish(generations, lambda done, total: None)
    refuse_broken(generations, trainer.model)
    return [each.tokens for each in generations]
