"""Every check fires on the facts of its fault, and none fires on a healthy run."""

import math

import pytest

from ftmagic.checks import run_checks
from ftmagic.checks.registry import CHECKS
from ftmagic.records.facts import Facts, Memory, Tally, Template
from tests.support.recorded import GIB, HOST, healthy_facts, notable, recipe


def some(count=2):
    return Tally(count=count, examples=["rows.csv, line 7"])


def faults(**counts):
    return {"data": {"faults": {name: some(count) for name, count in counts.items()}}}


TIGHT = Memory(by_component={"weights": 9, "activations": 0, "logits": 0}, limit_bytes=8)

# id, level, recipe keys, changes to healthy facts
CASES = [
    ("ignore-unknown", "warning", {"ignore": ["duplicate-row"]}, {}),
    ("ignore-unknown", "warning", {"ignore": ["no-rows-left"]}, {}),
    ("stray-distributed-env", "fixed", {}, {"host": {"launcher_variables": {"LOCAL_RANK": "0"}}}),
    ("mlflow-autologging", "fixed", {}, {"host": {"autologging": ["mlflow"]}}),
    ("dataparallel-multi-gpu", "fixed", {}, {"host": {"gpus": ["T4", "T4"]}}),
    ("gpu-unused", "warning", {}, {"host": {"gpus": ["T4"]}, "device": {"kind": "cpu"}}),
    ("quantized-model-spills", "error", {}, {"plan": {"memory": TIGHT}}),
    ("device-map-conflict", "error", {}, {"observed": {"devices": ["cpu", "cuda:0"]}}),
    ("gc-reentrant-ddp", "error", {}, {"observed": {"wrapper": "DDP", "reentrant": True}}),
    ("gc-reentrant-ddp", "warning", {}, {"observed": {"wrapper": "DDP"}}),
    ("bf16-on-old-gpu", "error", {"precision": "bf16"}, {}),
    ("fp16-needs-cuda", "error", {"precision": "fp16"}, {"device": {"kind": "mps"}}),
    ("precision-differs", "error", {}, {"observed": {"compute_dtypes": ["fp32"]}}),
    ("precision-differs", "error", {}, {"observed": {"scaler": False}}),
    ("fp16-scaler-dtype", "error", {}, {"observed": {"adapter_dtypes": ["bf16"]}}),
    ("fp16-overflow-nan", "error", {}, {"observed": {"losses": [math.nan]}}),
    ("fp16-overflow-nan", "error", {}, {"observed": {"not_finite": some(), "unmoved": some(448)}}),
    ("kbit-upcast", "warning", {}, {"observed": {"stored_bytes": {"nf4": GIB, "fp32": GIB}}}),
    ("quantization-differs", "error", {}, {"observed": {"stored_bytes": {"fp16": GIB}}}),
    ("checkpointing-impossible", "error", {"checkpointing": [32]}, {}),
    (
        "checkpointing-impossible",
        "error",
        {"checkpointing": "on"},
        {"model": {"supports_checkpointing": False}},
    ),
    ("gc-silently-off", "error", {}, {"observed": {"recomputed": []}}),
    ("lora-targets-unmatched", "error", {}, {"model": {"unmatched_targets": ["qproj"]}}),
    ("gc-no-grads", "warning", {}, {"observed": {"without_gradient": some(), "unmoved": some()}}),
    ("adapter-frozen", "error", {}, {"observed": {"unmoved": some()}}),
    ("trainer-field", "error", {"trainer": {"bf16": True}}, {}),
    ("trainer-field-inert", "warning", {"trainer": {"logging_steps": 5}}, {}),
    ("trainer-field-inert", "warning", {"trainer": {"eval_steps": 5}}, {}),
    ("no-rows-left", "error", {}, {"data": {"rows": 0}}),
    ("max-length-beyond-model", "error", {}, {"model": {"context": 512}}),
    ("truncation-removes-answer", "warning", {}, faults(cut=2)),
    ("truncation-removes-answer", "error", {}, faults(cut_away=3000)),
    ("stop-token-not-trained", "warning", {}, faults(no_stop=2)),
    ("stop-token-not-trained", "error", {}, faults(no_stop=1000)),
    ("assistant-mask-empty", "warning", {}, faults(no_answer=2)),
    ("empty-answers", "warning", {}, faults(empty_answer=2)),
    ("empty-answers", "error", {}, faults(empty_answer=900)),
    ("empty-prompts", "warning", {}, faults(empty_prompt=2)),
    ("duplicate-rows", "warning", {}, faults(duplicate=2)),
    ("eval-rows-in-training", "warning", {}, faults(leaked=2)),
    ("no-chat-template", "fixed", {}, {"data": {"template": Template(own=False)}}),
    ("template-rejects-roles", "error", {}, faults(rejected=2)),
    ("template-rejects-roles", "fixed", {}, faults(system_folded=2)),
    ("template-drops-turns", "error", {}, faults(turn_lost=2)),
    ("prompt-prefix-mismatch", "warning", {}, faults(prompt_differs=2)),
    ("double-bos", "warning", {}, faults(double_bos=2)),
    ("special-tokens-in-text", "warning", {}, faults(special_in_text=2)),
    ("vocab-resize-mismatch", "error", {}, {"data": {"largest_token_id": 32_000}}),
    ("untrained-special-tokens", "error", {}, {"embeddings": {"untrained": ["<|eot_id|>"]}}),
]


@pytest.mark.parametrize(("id", "level", "keys", "changes"), CASES, ids=[case[0] for case in CASES])
def test_a_fault_draws_its_own_finding_and_no_other(id, level, keys, changes):
    found = notable(recipe(**keys), healthy_facts(**changes))
    assert {each.id: each.level for each in found.values()} == {id: level}
    assert found[id].fix or level == "fixed"


def test_every_check_has_a_case():
    assert {case[0] for case in CASES} == set(CHECKS)


def test_a_healthy_run_draws_nothing():
    assert {finding.level for finding in run_checks(recipe(), healthy_facts())} == {"ok"}


def test_what_was_not_checked_is_not_passed():
    levels = {finding.id: finding.level for finding in run_checks(recipe(), Facts(host=HOST))}
    assert levels["gc-silently-off"] == levels["adapter-frozen"] == "not_checked"


def test_an_ignored_error_stays_visible_as_a_warning():
    asked = recipe(precision="bf16", ignore=["bf16-on-old-gpu"])
    found = notable(asked, healthy_facts())["bf16-on-old-gpu"]
    assert (found.level, found.ignored) == ("warning", True)


def test_what_no_run_survives_cannot_be_ignored():
    asked = recipe(checkpointing=[99], ignore=["checkpointing-impossible"])
    assert notable(asked, healthy_facts())["checkpointing-impossible"].level == "error"
