from ftmagic.data.snapshot import SourceRows, encoded
from ftmagic.recipe.recipe import PartialRecipe


def read(source, columns=None, hub_endpoint=None, method="sft", **options):
    """The rows of one source as a snapshot would take them, and its summary."""
    data = {"source": source, **options}
    recipe = PartialRecipe(data=data, columns=columns, hub_endpoint=hub_endpoint, method=method)
    reader = SourceRows(recipe.data[0], recipe)
    rows = [row for place, row in reader if encoded(row, place)]
    return rows, reader.summary()


def pairs(source, **options):
    rows = read(source, **options)[0]
    return [tuple(turn["content"] for turn in row["messages"]) for row in rows]


def chat(*contents, system=None):
    turns = [{"role": "system", "content": system}] if system else []
    roles = ("user", "assistant")
    return turns + [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]


TOOL = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
WITH_TOOLS = {
    "messages": [
        *chat("q"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": "a"},
    ],
    "tools": [{"type": "function", "function": TOOL}],
}
