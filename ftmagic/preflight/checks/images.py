"""Whether the rows' images reach the model."""

from ftmagic.messages import counted
from ftmagic.recipe.derived import is_sharded, lora_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data, SourceSummary
from ftmagic.records.facts import Observed
from ftmagic.records.model import Model

_NAMES = ("image", "images", "img", "photo", "picture", "scan")


@check("images-unused", "recipe")
def images_are_read(recipe: Recipe, model: Model, sources: list[SourceSummary]) -> Findings:
    """Whether a model that sees is given the column that seems to hold images."""
    for source in (each for each in sources if model.tower and "image" not in each.columns):
        if name := next((each for each in source.unused_columns if each.lower() in _NAMES), None):
            yield found(
                "error",
                f"The model can see, and the column `{name}` of `{source.name}` is not used.",
                f"If it holds images, add `image: {name}` to `columns`. Else add "
                "`ignore: [images-unused]`.",
                key="columns",
            )


@check("images-unusable", "recipe", can_be_ignored=False)
def images_can_be_trained_on(recipe: Recipe, data: Data) -> Findings:
    """Whether the keys about images have images, and those a model that is whole."""
    if (lora := lora_of(recipe)) and lora.vision and not data.images:
        message = "`lora.vision` adapts the vision tower, and no row holds an image."
        yield found("error", message, "Remove it, or add `image` to `columns`.", key="lora.vision")
    if data.images and is_sharded(recipe):
        message = f"`strategy: {recipe.strategy}` does not take images."
        yield found("error", message, "Remove it: `devices` alone does.", key="strategy")


@check("pixel-boxes", "recipe")
def boxes_fit_their_images(data: Data) -> Findings:
    """Whether answers give boxes in the pixels of an image that the model gets smaller."""
    if boxes := data.having("pixel_boxes"):
        yield found(
            "error",
            f"In {counted(boxes.count, 'row')} the answer seems to give a box in pixels, and the "
            "image is shrunk for the model, so those numbers are no longer places in it.",
            "Give each box in thousandths of the image's width and height, or raise `image_size`. "
            "If the boxes are relative already, add `ignore: [pixel-boxes]`.",
            evidence=boxes,
            key="image_size",
        )


@check("image-ignored", "recipe")
def the_image_matters(observed: Observed) -> Findings:
    """Whether a row's loss changes when it is given another image."""
    if not observed.losses_by_image:
        return
    own, other = observed.losses_by_image
    if own != other:
        yield found("ok", f"The image matters: with another, a loss of {own:.4g} is {other:.4g}.")
    else:
        yield found(
            "error",
            f"A row's loss is {own:.4g} with its own image and with another, so the model does not "
            "see it.",
            "Put the image before the answer, and check that the model's own weights are whole.",
        )
