"""A script's command line, as its defaults."""

from typing import Any

from ftmagic.importers.python.values import UNKNOWN, Call, Settings, is_call, name_of


def outcome(call: Call, earlier: list[Call]) -> Any:
    """None for a call that parses nothing."""
    if call.name == "SimpleNamespace":
        return Settings({name: each.value for name, each in call.keywords.items()})
    if call.name == "parse_args_into_dataclasses" and is_call(call.owner, "HfArgumentParser"):
        kinds = call.owner.value("dataclass_types")
        return [
            Settings(dict(each.fields), is_parsed=True) if isinstance(each, Settings) else UNKNOWN
            for each in (kinds if isinstance(kinds, list) else [kinds])
        ]
    if call.name in ("parse_args", "parse_known_args") and is_call(call.owner, "ArgumentParser"):
        added = (each for each in earlier if each.name == "add_argument")
        parsed = Settings(dict(map(_option, added)), is_parsed=True)
        return parsed if call.name == "parse_args" else [parsed, []]
    return None


def field_default(value: Any) -> Any:
    """Of what a class's body assigns."""
    if not is_call(value, "field"):
        return value
    return value.value("default") if "default" in value.keywords else UNKNOWN


def _option(added: Call) -> tuple[str, Any]:
    flags = [str(each.value) for each in added.arguments] or [""]
    flag = next((each for each in flags if each.startswith("--")), flags[0])
    named = {name: each.value for name, each in added.keywords.items()}
    name = str(named.get("dest") or flag.lstrip("-").replace("-", "_"))
    if "default" in named:
        is_converted = isinstance(named["default"], str) and name_of(named.get("type")) != "str"
        return name, UNKNOWN if is_converted and "type" in named else named["default"]
    if named.get("action") in ("store_true", "store_false"):
        return name, named["action"] == "store_false"
    return name, UNKNOWN if named.get("required") or not flag.startswith("-") else None
