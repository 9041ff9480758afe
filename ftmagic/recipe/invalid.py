"""What pydantic refuses, in the recipe's own terms."""

from collections.abc import Mapping

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ftmagic.messages import Finding, code, did_you_mean, mistake, shortened
from ftmagic.recipe.foreign import advice_on
from ftmagic.recipe.mistakes import key_of, section_in
from ftmagic.recipe.values import Key


def explain(
    error: ValidationError, schema: type[BaseModel], keys: Mapping[str, object]
) -> list[Finding]:
    """One mistake for each key at fault; pydantic gives one for each branch of a union."""
    by_key: dict[str | None, Finding] = {}
    for details in error.errors():
        found = _explain_one(details, schema, keys)
        by_key.setdefault(found.key, found)
    # A list whose only item is wrong is reported as empty too, and a misspelt key as missing.
    return [
        found
        for key, found in by_key.items()
        if not any(str(other).startswith(f"{key}.") for other in by_key)
        and not (
            found.message.endswith("is missing.")
            and any(other.fix.startswith(_standing_for(key)) for other in by_key.values())
        )
    ]


def _standing_for(key: str | None) -> tuple[str, ...]:
    return f"Did you mean `{key}`?", f"Write `{key}: "


def _explain_one(
    details: ErrorDetails, schema: type[BaseModel], keys: Mapping[str, object]
) -> Finding:
    path: list[str] = []
    section: type[BaseModel] | None = schema
    key = Key("experiment", "", "")
    for index, part in enumerate(details["loc"]):
        is_last = index == len(details["loc"]) - 1
        if section and details["type"] == "extra_forbidden" and is_last:
            return _unknown_key([*path, str(part)], section, schema, keys)
        if section and isinstance(part, int):
            path.append(str(part))
        elif section and part in section.model_fields:
            field = section.model_fields[str(part)]
            path.append(str(part))
            key, section = key_of(field), section_in(field.annotation)
    dotted, shown = ".".join(path), _shown(path)
    if details["type"] == "missing":
        return mistake(dotted, f"`{path[-1]}` is missing.", f"Add it, with {key.expects}.")
    if details["type"] == "value_error":
        return mistake(dotted, f"`{shown}` {details['ctx']['error']}")
    given = details["input"]
    if given is None:
        return mistake(dotted, f"`{shown}` has no value.", f"Give it {key.expects}.")
    if not isinstance(given, str | int | float):
        fix = "Put text that starts with a bracket in quotes." if key.expects == "text" else ""
        kind = "map" if isinstance(given, dict) else type(given).__name__
        return mistake(dotted, f"`{shown}` must be {key.expects}, not this {kind}.", fix)
    message = f"`{shown}` must be {key.expects}, not `{shortened(str(given))}`."
    return mistake(dotted, message, did_you_mean(str(given), key.choices))


def _unknown_key(
    path: list[str], section: type[BaseModel], schema: type[BaseModel], keys: Mapping[str, object]
) -> Finding:
    name, known = path[-1], section.model_fields
    if ":" in name or "=" in name:
        fix = "Write `key: value`, with a colon and a space."
    elif section is not schema and name in schema.model_fields:
        fix = "It belongs at the top level: remove its indent."
    else:
        fix = _in_our_words(path, keys) or did_you_mean(name, known)
        fix = fix or f"The keys are {code(known, most=40)}."
    where = f"`{_shown(path[:-1])}`" if path[:-1] else "a recipe"
    return mistake(".".join(path), f"`{shortened(name)}` is not a key of {where}.", fix)


def _in_our_words(path: list[str], keys: Mapping[str, object]) -> str:
    """For another tool's key."""
    beside = keys if len(path) == 1 else keys.get("lora") if path[:-1] == ["lora"] else None
    return advice_on(beside, path[-1]) if isinstance(beside, Mapping) else ""


def _shown(path: list[str]) -> str:
    return ".".join(part for part in path if not part.isdigit() and part != "source")
