"""Loading a model into the user's own process, behind the checks that need no data."""

from typing import TYPE_CHECKING

from ftmagic.engine.rng import rng_state_kept
from ftmagic.host.survey import survey_host
from ftmagic.messages import FtmagicError
from ftmagic.models import hub, loading
from ftmagic.models.description import describe_model
from ftmagic.models.device import find_device
from ftmagic.models.tokenizer import load_tokenizer
from ftmagic.preflight.checks import run_checks
from ftmagic.preflight.planning.decide import decide
from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import Data
from ftmagic.records.facts import Facts

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


# The plan's weights and precision do not depend on the rows.
_ANY_ROWS = Data(rows=1, tokens=2, trained_tokens=1, longest=2, max_length=2)


def load_for_training(
    recipe: Recipe, gpu: int
) -> "tuple[PreTrainedModel, PreTrainedTokenizerBase]":
    device = find_device(gpu)
    files = hub.fetch_description(
        recipe.model, recipe.revision, recipe.hub_endpoint, recipe.trust_remote_code
    )
    model, _ = describe_model(files, lora_of(recipe))
    plan = decide(recipe, device, model, _ANY_ROWS)
    facts = Facts(host=survey_host(), device=device, model=model, plan=plan)
    if errors := [each for each in run_checks(facts, recipe) if each.level == "error"]:
        raise FtmagicError(errors[0].message, errors[0].fix, id=errors[0].id)
    tokenizer = load_tokenizer(files, model.vocabulary)
    hub.fetch_weights(files)
    base = loading.load_base(
        files,
        device=plan.device,
        precision=loading.stored_precision(lora_of(recipe), plan.precision),
        quantization=plan.quantization,
    )
    with rng_state_kept(base.device):
        return loading.attach_adapters(base, lora_of(recipe), recipe.seed, files).train(), tokenizer
