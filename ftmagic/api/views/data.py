"""What the panel says of the data."""

from collections.abc import Iterator

from ftmagic.api.views.blocks import (
    Bar,
    Lengths,
    Part,
    Previews,
    Small,
    shares,
)
from ftmagic.messages import code, counted, listing, shortened
from ftmagic.records.data import Data, SourceSummary
from ftmagic.records.facts import Facts


def data_rows(facts: Facts) -> Iterator[tuple[str, Part | list[Part]]]:
    notes, data = [describe_source(source) for source in facts.sources], facts.data
    if data is None:
        if facts.sources:
            rows = sum(source.rows for source in facts.sources)
            yield "Data", [f"{counted(rows, 'row')} read", *map(Small, notes)]
        return
    counts = [f"{counted(data.rows, 'pair' if data.kind == 'pairs' else 'row')} to train on"]
    counts += [f"{data.rows_dropped:,} left out"] if data.rows_dropped else []
    counts += [f"{data.eval_rows:,} to evaluate on" if data.eval_rows else "no evaluation set"]
    share = f" ({data.trained_tokens / data.tokens:.0%})" if data.tokens else ""
    learnt = f"{data.trained_tokens:,} of {counted(data.tokens, 'token')} carry loss{share}."
    if data.kind == "prompts":
        learnt = "They are prompts: what carries loss is what the model samples after them."
    headline = f"{', '.join(counts)} ({data.eval_reason}). {learnt}"
    if data.rows_split:
        notes.append(
            f"{counted(data.rows_split, 'row')} became {data.split_into:,} sequences, each counted "
            "as a row to train on. A long document is split, and an answer stands alone where the "
            "template would rewrite it once another turn follows."
        )
    if data.examined:
        notes.append(f"Tokens, lengths and faults are those of {counted(data.examined, 'row')}.")
    if data.system and data.conversations:
        notes.append(f"`{shortened(data.system)}` is the system prompt in use too.")
    if data.tools:
        notes.append(f"In use, a prompt is offered the rows' {counted(len(data.tools), 'tool')}.")
    if options := data.template.options:
        pairs = code(f"{name}: {value}" for name, value in options.items())
        notes.append(f"The template gets {pairs}, in training and in `generate`.")
    yield "Data", [headline, *map(Small, notes)]
    if images := data.images:
        fewest, most = images.fewest_tokens, images.most_tokens
        each = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
        caption = f"{counted(images.count, 'image')} of {each} tokens each, which carry no loss."
        yield "Images", [caption, images]
    if data.previews:
        yield "Rows", Previews(data.previews)


def describe_source(source: SourceSummary) -> str:
    held_out = "evaluation " if source.held_out else ""
    parts = [f"{counted(source.rows, held_out + 'row')}, as {source.shape}"]
    parts += [f"{role} from `{name}`" for role, name in source.columns.items() if role != name]
    if source.sampled_from:
        parts.append(f"sampled from {source.sampled_from:,}")
    if source.weight:
        parts.append(f"weight {source.weight:g}, so an epoch takes each row that often")
    if source.unused_columns:
        parts.append(f"not used: {code(source.unused_columns, most=8)}")
    if source.encodings:
        parts.append(f"read as {listing(source.encodings)} (set `encoding` if that is wrong)")
    if source.skipped:
        parts.append(f"skipped {listing(counted(n, kind) for kind, n in source.skipped.items())}")
    part = f" ({source.part})" if source.part else ""
    return f"`{source.name}`{part}: {'; '.join(parts)}."


def lengths_of(data: Data | None) -> Lengths | None:
    if not (data and (histogram := data.histogram)):
        return None
    bars = []
    for index, share in enumerate(shares(histogram.counts)):
        low = histogram.first + index * histogram.width
        high = min(low + histogram.width - 1, data.longest)
        span = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        label = f"{counted(histogram.counts[index], 'row')} of {span} tokens"
        bars.append(Bar(share, label, marked=high > data.max_length))
    cut_before = next((index for index, bar in enumerate(bars) if bar.marked), None)
    is_cut = cut_before is not None or data.having("cut")
    cut = f"cut at {data.max_length:,}" if is_cut else "none is cut"
    caption = f"{histogram.first:,} to {data.longest:,} tokens a row, median {data.median:,}; {cut}"
    return Lengths(bars, cut_before, caption)
