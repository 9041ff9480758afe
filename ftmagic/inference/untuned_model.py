"""A published language model as a predictor, which is how a local teacher answers."""

from ftmagic.data.chat import study_template, template_source
from ftmagic.messages import FtmagicError
from ftmagic.models import hub
from ftmagic.models.description import describe_model, longest_packed_row, values_per_token
from ftmagic.models.device import find_device
from ftmagic.models.loading import load_base
from ftmagic.models.saving import greedy_config
from ftmagic.preflight.planning.precision import best_precision
from ftmagic.serving.decoder_predictor import DecoderPredictor
from ftmagic.serving.decoding import BatchLimits
from ftmagic.serving.language_model import LanguageModel, PromptFormat
from ftmagic.serving.outputs import output_of
from ftmagic.serving.task import Task

_MAX_NEW_TOKENS = 1024


def untuned_predictor(
    name: str, task: Task, hub_endpoint: str | None, is_trusted: bool
) -> DecoderPredictor:
    """Load the model in 4 bits on a GPU, to save memory, and elsewhere unquantized, for speed."""
    files, device = hub.fetch_description(name, None, hub_endpoint, is_trusted), find_device()
    if hub.is_encoder(files):
        fix = "Name an instruction-tuned language model, or a run that was trained on answers."
        raise FtmagicError(f"`{name}` is an encoder, and cannot teach.", fix, id="teacher-failed")
    facts = describe_model(files, None)[0]
    tokenizer = hub.load_tokenizer(files, facts.vocabulary)
    thinks = "enable_thinking" in template_source(tokenizer)
    options = {"enable_thinking": False} if thinks else {}
    template = study_template(tokenizer, options, hub.model_stop_ids(files))
    hub.fetch_weights(files)
    model = load_base(
        files,
        device=device.torch_name,
        precision=best_precision(device, facts)[0],
        quantization=facts.stored_in or ("4bit" if device.kind == "cuda" else "none"),
    ).eval()
    model.generation_config = greedy_config(tokenizer, template)
    longest = longest_packed_row(model, facts.context, False)
    limits = BatchLimits.within(find_device().free_bytes, model, values_per_token(model), longest)
    prompts = PromptFormat(
        template=template, is_chat=True, context=facts.context, max_new_tokens=_MAX_NEW_TOKENS
    )
    return DecoderPredictor(LanguageModel(model, tokenizer, prompts, limits), output_of(task, True))
