"""Every check fires on the facts of its fault, and none fires on a healthy run, trainer or host."""

import math
import re

import pytest

from ftmagic.messages import Finding, Occurrences, Record
from ftmagic.preflight.checks import CHECKS, run_checks
from ftmagic.records.data import SourceSummary
from ftmagic.records.facts import Facts, Memory, Resume, Sampled
from ftmagic.records.host import Runtime
from ftmagic.records.labelling import Correcting, Teaching
from ftmagic.records.model import TokenizerChanges, Tower, TrainedToken
from ftmagic.records.scores import Answers
from ftmagic.records.trainer import (
    Evaluation,
    LossScale,
    MlflowUse,
    NoTrial,
    ObservedLoss,
    SavedCheckpoint,
    Targets,
    Wrapper,
)
from ftmagic.serving.chat import Template
from tests.support.recorded import (
    GIB,
    HOST,
    INSTALLATION,
    OWN_TRAINER,
    STORAGE,
    healthy_facts,
    host_facts,
    notable,
    recipe,
    trainer_facts,
)


def some(count=2):
    return Occurrences(count=count, examples=["rows.csv, line 7"])


def faults(**counts):
    return {"data": {"faults": {name: some(count) for name, count in counts.items()}}}


def left_out(**counts):
    return {"data": faults(**counts)["data"] | {"left_out_for": [*counts]}}


def answers(**faults):
    return {"answers": Answers(kind="label", reason="", metrics=[], **faults)}


def taught(**faults):
    about = {"teacher": "big", "destination": "", "form": "", "rows": 9, "max_calls": 9}
    return {"teaching": Teaching(**about, **faults)}


def source(**faults):
    return SourceSummary(name="rows", shape="messages", rows=9, **faults)


def memory(weights, activations=0, logits=0):
    parts = {"weights": weights, "activations": activations, "logits": logits}
    in_bytes = {name: int(gib * GIB) for name, gib in parts.items()}
    return Memory(by_component=in_bytes, limit_bytes=8 * GIB, is_rough=False)


TIGHT, MANY_LOGITS = memory(9), memory(1, logits=5)
RESUME = Resume(step=4, precision="fp16", trained_tokens=200_000)
TOKEN = TrainedToken(text="<a>", id=9, is_new=True, is_special=False, starts_from=[1])
WITH_A_TOKEN = {"model": {"tokenizer_changes": TokenizerChanges(tokens=[TOKEN])}}
DPO = {"method": "dpo", "reference": "base"}
OLD_DEEPSPEED = {"versions": {"deepspeed": "0.19.2"}}


def sampled(**changes):
    usual = {"groups": 4, "group_size": 4, "tied_groups": 0, "cut_off_share": 0, "most_tokens": 9}
    return Sampled(rewards=[], **usual | changes)


TOWER = Tower(layers=1, layer_width=1, patch_values=1, is_plain=True)
ON_A_CPU = {"kind": "cpu"}
COLAB = {"runtime": Runtime(name="colab")}

# id, level, recipe keys, changes to healthy facts
CASES = [
    ("ignore-unknown", "warning", {"ignore": ["duplicate-row"]}, {}),
    ("files-not-read", "warning", {}, {"sources": [source(unread_files=some())]}),
    (
        "images-unused",
        "error",
        {},
        {"model": {"tower": TOWER}, "sources": [source(unused_columns=["image"])]},
    ),
    ("teacher-unanswered", "warning", {}, taught(unanswered={"it refused": ["line 7"]})),
    ("teacher-unanswered", "warning", {}, taught(over_the_limit=2)),
    ("corrections-unmatched", "warning", {}, {"correcting": Correcting(unmatched=some())}),
    ("images-unusable", "error", {"lora": {"vision": True}}, {}),
    ("image-ignored", "error", {}, {"observed": {"losses_by_image": (2.5, 2.5)}}),
    ("answers-conflict", "warning", {}, answers(conflicting=some())),
    ("pixel-boxes", "error", {}, faults(pixel_boxes=2)),
    ("columns-swapped", "error", {}, {"data": {"distinct_prompts": 3, "distinct_answers": 900}}),
    ("labels-near-duplicate", "error", {}, answers(near_duplicates=some())),
    ("labels-imbalanced", "warning", {}, answers(commonest_share=0.9)),
    ("labels-imbalanced", "fixed", {}, answers(commonest_share=0.9, rare_weight=4.5)),
    ("metric-unfit", "error", {}, answers(unfit=["`mae` scores numbers."])),
    (
        "eval-groups-split",
        "warning",
        {},
        {"sources": [source(likely_groups={"shop": 40})], "data": {"eval_rows": 9}},
    ),
    ("labels-rare", "warning", {}, answers(rare=some())),
    ("field-values-stray", "warning", {}, answers(strays=some())),
    ("evaluation-set-needed", "error", {"patience": 2}, {"data": {"eval_rows": 0}}),
    ("stray-quotes", "warning", {}, {"sources": [source(stray_quotes=some())]}),
    ("turn-keys-not-read", "warning", {}, faults(unread_key=2)),
    ("system-prompt-unused", "warning", {"system": "Be brief."}, faults(system_unused=2)),
    ("system-prompt-unused", "error", {"system": "Be brief."}, faults(own_system=1000)),
    ("resume-relabelled", "error", {}, {"resume": Resume(step=4, is_relabelled=True)}),
    ("dpo-pairs-equal", "warning", {"method": "dpo"}, faults(pair_equal=2)),
    ("dpo-pairs-equal", "error", {"method": "dpo"}, faults(pair_equal_cut=900)),
    ("dpo-reference", "error", {"method": "dpo"}, {"plan": DPO, "observed": {"first_drift": 0.1}}),
    (
        "kto-reference",
        "error",
        {"method": "kto"},
        {"plan": DPO, "observed": {"first_drift": 0.1}, "data": {"extra_totals": {"label": 500}}},
    ),
    (
        "kto-labels-unbalanced",
        "warning",
        {"method": "kto"},
        {"data": {"extra_totals": {"label": 50}}},
    ),
    ("reward-constant", "error", {"method": "grpo"}, {"sampled": sampled(tied_groups=4)}),
    ("completions-cut-off", "warning", {"method": "grpo"}, {"sampled": sampled(cut_off_share=0.9)}),
    ("vllm-unusable", "error", {"method": "grpo", "trainer": {"use_vllm": True}}, {}),
    ("strategy-not-needed", "fixed", {"strategy": "fsdp"}, {}),
    ("strategy-unusable", "error", {}, {"plan": {"strategy": "zero2"}}),
    ("zero3-checkpointing", "error", {}, {"plan": {"strategy": "zero3"}, "host": OLD_DEEPSPEED}),
    ("max-length-beyond-model", "error", {"method": "grpo"}, {"model": {"context": 1100}}),
    ("ignore-unknown", "warning", {"ignore": ["no-rows-left"]}, {}),
    ("stray-distributed-env", "fixed", {}, {"host": {"launcher_variables": {"LOCAL_RANK": "0"}}}),
    ("mlflow-autologging", "fixed", {}, {"host": {"autologging": ["mlflow"]}}),
    ("dataparallel-multi-gpu", "fixed", {}, {"host": {"gpus": ["T4", "T4"]}}),
    ("gpu-unused", "warning", {}, {"host": {"gpus": ["T4"]}, "device": {"kind": "cpu"}}),
    ("quantized-model-spills", "error", {}, {"plan": {"memory": TIGHT}}),
    ("plan-does-not-fit", "error", {}, {"plan": {"memory": memory(6, 3)}}),
    ("plan-does-not-fit", "warning", {}, {"plan": {"memory": memory(6, 1.5)}}),
    ("peak-over-limit", "error", {}, {"observed": {"peak_bytes": 20 * GIB}}),
    ("memory-replanned", "fixed", {}, {"plan": {"setbacks": ["Memory ran out in the trial"]}}),
    ("fast-path-differs", "fixed", {}, {"comparison": {"refused": {"packing": "it differs"}}}),
    ("speedup-failed", "fixed", {}, {"failed_speedups": {"triton_head": "OSError: no cc"}}),
    ("offload-needs-cuda", "fixed", {"checkpointing": "offload"}, {"device": {"kind": "mps"}}),
    ("checkpointing-impossible", "error", {"checkpointing": [0, 500]}, {}),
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
    ("stop-token-not-trained", "error", {}, left_out(no_stop=1001)),
    ("assistant-mask-empty", "warning", {}, faults(no_answer=2)),
    ("empty-answers", "warning", {}, faults(empty_answer=2)),
    ("empty-answers", "error", {}, left_out(empty_answer=1001)),
    ("empty-prompts", "warning", {}, faults(empty_prompt=2)),
    ("duplicate-rows", "warning", {}, faults(duplicate=2)),
    ("eval-rows-in-training", "warning", {}, faults(leaked=2)),
    ("no-chat-template", "fixed", {}, {"data": {"template": Template(own=False)}}),
    ("template-rejects-roles", "error", {}, faults(rejected=2)),
    ("template-rejects-roles", "fixed", {}, faults(system_folded=2)),
    ("template-drops-turns", "error", {}, faults(turn_lost=2)),
    ("prompt-prefix-mismatch", "error", {}, faults(prompt_differs=2)),
    ("double-bos", "warning", {}, faults(double_bos=2)),
    ("special-tokens-in-text", "warning", {}, faults(special_in_text=2)),
    ("vocab-resize-mismatch", "error", {}, {"data": {"largest_token_id": 32_000}}),
    ("untrained-special-tokens", "error", {}, {"embeddings": {"untrained": ["<|eot_id|>"]}}),
    ("model-unusable", "warning", {}, {"model": {"lacks_weights": True}}),
    ("quantized-share-low", "warning", {}, {"observed": {"quantized_share": 0.85}}),
    ("tokens-added", "fixed", {}, WITH_A_TOKEN | {"data": {"special_tokens": {9: "<a>"}}}),
    ("special-tokens-unused", "warning", {"special_tokens": ["<a>"]}, WITH_A_TOKEN),
    ("lora-learning-rate-too-low", "warning", {}, {"plan": {"learning_rate": 2e-5}}),
    ("lora-learning-rate-too-low", "warning", {}, {"plan": {"warmup_updates": 500}}),
    ("gpu-arch-unsupported", "error", {}, {"device": {"kernels": ["sm_80", "compute_90"]}}),
    ("moe-experts-not-quantized", "warning", {}, {"model": {"expert_parameters": 6 * 10**9}}),
    ("oom-logits", "warning", {}, {"plan": {"memory": MANY_LOGITS}}),
    ("oom-stale-notebook", "warning", {}, {"host": {"pinned_bytes": GIB}}),
    ("oom-stale-notebook", "warning", {}, {"host": {"cuda_bytes": 4 * GIB}}),
    ("fp16-overflow-family", "warning", {}, {"model": {"family": "gemma3_text"}}),
    ("folklore-variables", "warning", {}, {"host": {"folklore_variables": ["ACCELERATE_USE_DDP"]}}),
    ("version-mismatch", "warning", {}, {"host": {"versions": {"trl": "0.24.0"}}}),
    ("version-mismatch", "warning", {}, {"host": {"versions": {"transformers": "6.0.0rc1"}}}),
    ("ephemeral-output", "warning", {}, {"host": COLAB, "storage": {"lasting": False}}),
    ("output-unwritable", "error", {}, {"storage": {"refuses": "write"}}),
    ("output-unwritable", "warning", {}, {"storage": {"free_bytes": GIB // 2}}),
    ("checkpoint-not-trainable", "error", {}, {"model": {"stored_as": "gptq"}}),
    ("checkpoint-incomplete", "fixed", {}, {"resume": Resume(step=0, torn=[4])}),
    ("resume-stale-run", "error", {}, {"resume": Resume(step=4, trained_tokens=7)}),
    (
        "resume-stale-run",
        "warning",
        {},
        {"resume": RESUME.model_copy(update={"precision": "bf16"})},
    ),
    ("4bit-misread", "error", {}, {"model": {"misread_in_4bit": ["q_proj"]}, "device": ON_A_CPU}),
    ("pickle-weights", "warning", {}, {"model": {"pickled": True}}),
]


def own(**fields):
    """Changes to a healthy trainer. A dict changes the part of that name."""
    for name, value in fields.items():
        if isinstance(part := getattr(OWN_TRAINER, name), Record):
            fields[name] = part.model_copy(update=value)
    return {"trainer": fields}


def targets(**counts):
    return {"data": {"targets": Targets(rows=10, real_tokens=200, trained=100, **counts)}}


ADDED_UP = ObservedLoss(scale=LossScale(accumulation=4, by_accumulation=4))
DDP = {"is_distributed": True, "finds_unused": True}
FAILURE = Finding(id="out-of-memory", level="error", message="Memory ran out.", fix="Use less.")
OFF = {"reads_on": False, "will_enable": False}

# id, level, changes to a healthy trainer's facts
TRAINER_CASES = [
    (
        "gc-partial-dpo",
        "error",
        {"plan": DPO, "trainer": {"method": "dpo", "recomputes_some": True}},
    ),
    (
        "gc-generation-broken",
        "warning",
        {"trainer": {"method": "grpo"}, "sampled": sampled(differs_in_training=True)},
    ),
    ("zero3-checkpointing", "error", {"trainer": {"deepspeed_stage": 3}, "host": OLD_DEEPSPEED}),
    ("lora-targets-unmatched", "warning", {"model": {"unmatched_targets": ["qkv_proj"]}}),
    ("gc-no-grads", "error", {"observed": {"reentrant": True, "without_gradient": some(400)}}),
    ("adapter-frozen", "error", own(adapters={"trainable": 0}, trainable_dtypes=[])),
    ("adapter-frozen", "warning", own(adapters={"trainable": 0})),
    ("weights-do-not-move", "error", {"observed": {"outside_optimizer": some(448)}}),
    ("weights-do-not-move", "warning", {"observed": {"unmoved": some(300)}}),
    ("adapter-keys-missing", "error", own(adapters={"wrapped_twice": True})),
    ("checkpointing-impossible", "error", {"model": {"supports_checkpointing": False}}),
    ("gc-silently-off", "warning", {"observed": {"recomputed": []}}),
    ("gc-silently-on", "warning", own(checkpointing=OFF) | {"plan": {"checkpointed": []}}),
    ("gc-silently-on", "warning", own(checkpointing={"on_model": [0, 2]})),
    ("gc-options-ignored", "warning", own(checkpointing={"options_ignored": True})),
    ("gc-function-replaced", "warning", own(checkpointing={"function_from": "unsloth_zoo"})),
    ("device-map-conflict", "error", own(placement=["cuda:1"])),
    ("quantized-model-spills", "error", own(placement=["cpu", "cuda:0"])),
    ("flash-attention-unsupported", "error", own(attention="flash_attention_2")),
    ("eager-attention", "warning", own(attention="eager") | {"data": {"longest": 4000}}),
    ("stray-distributed-env", "warning", {"host": {"launcher_variables": {"LOCAL_RANK": "0"}}}),
    ("stray-distributed-env", "warning", own(distribution=DDP)),
    ("leftover-process-group", "warning", {"host": {"process_group": 1}}),
    ("leftover-ddp-hooks", "error", own(distribution={"old_wrappers": 1})),
    ("accelerator-state-reset", "error", own(distribution={"state_is_lost": True})),
    (
        "gc-reentrant-ddp",
        "error",
        own(distribution=DDP, checkpointing={"reentrant": True}) | {"host": {"launcher": "srun"}},
    ),
    ("dataparallel-multi-gpu", "warning", own(distribution={"gpus": 2})),
    ("oom-evaluation", "error", own(evaluation=Evaluation(rows=500, batch_size=1, keeps_logits=1))),
    (
        "oom-evaluation",
        "warning",
        own(evaluation=Evaluation(rows=99, batch_size=64, keeps_logits=0)),
    ),
    ("mlflow-autologging", "warning", {"host": {"autologging": ["mlflow"]}}),
    ("train-wrapped", "warning", own(wrappers=[Wrapper(name="theirs", can_be_bypassed=False)])),
    ("bf16-on-old-gpu", "warning", {"plan": {"precision": "bf16"}}),
    ("precision-differs", "warning", own(flagged_precision="bf16")),
    ("precision-differs", "warning", own(quantized_compute="fp32")),
    ("precision-differs", "warning", {"observed": {"scaler": False}}),
    ("fp16-scaler-dtype", "error", own(trainable_dtypes=["bf16"])),
    ("scaler-skips-steps", "warning", {"observed": {"skipped_steps": 99, "loss_scale": 8.0}}),
    ("updates-rounded-away", "warning", {"observed": {"rounded_away": some(224)}}),
    (
        "4bit-repacked",
        "error",
        own(will_repack=True, evaluation=Evaluation(rows=9, batch_size=1, keeps_logits=False)),
    ),
    ("assistant-mask-empty", "warning", faults(no_answer=2)),
    ("vocab-resize-mismatch", "warning", own(adapters={"grown_embeddings": 1})),
    ("output-unwritable", "warning", {"storage": {"refuses": "append"}}),
    ("output-unwritable", "error", {"storage": {"free_bytes": GIB // 2}}),
    ("labels-misaligned", "error", targets(misaligned_rows=10, offset=1)),
    ("labels-misaligned", "warning", targets(misaligned_rows=2)),
    ("padding-trained", "error", targets(trained_padding=90)),
    ("padding-trained", "warning", targets(trained_padding=9)),
    ("loss-scaled-wrongly", "warning", {"observed": {"loss": ADDED_UP}}),
    ("labels-replaced", "error", faults(labels_replaced=2)),
    ("pad-is-eos", "error", faults(stop_masked=1000)),
    ("sharegpt-roles-unmapped", "error", faults(unknown_role=2)),
    ("tool-arguments-as-string", "warning", faults(string_arguments=2)),
    ("json-mixed-types", "warning", faults(null_keys=2)),
    ("csv-values-rewritten", "warning", faults(missing_cell=2)),
    ("packing-cross-attention", "warning", own(packing="wrapped")),
    ("packing-cross-attention", "warning", {"observed": {"packed_rows_leak": True}}),
    (
        "trial-failed",
        "error",
        {"facts": {"observed": None, "no_trial": NoTrial(reason="It failed.", failure=FAILURE)}},
    ),
    ("yaml-number-as-string", "error", own(numbers_as_text={"learning_rate": "2e-4"})),
    (
        "checkpoint-incomplete",
        "error",
        own(resumes_from=SavedCheckpoint(path="c", lacks=["optimizer.pt"], step=4, updates=375)),
    ),
    ("resume-stale-run", "warning", own(resumes_from=SavedCheckpoint(path="c", step=4, updates=9))),
    ("mlflow-active-run", "warning", own(mlflow=MlflowUse(scheme="", open_run_has_parameters=1))),
    ("mlflow-file-store", "error", own(mlflow=MlflowUse(scheme="", problem="maintenance mode"))),
    ("mlflow-param-limits", "warning", own(mlflow=MlflowUse(scheme="azureml", parameters=230))),
    ("restart-on-trained-weights", "warning", own(steps_taken=3)),
]


def hub(**fields):
    return {"installation": {"hub": INSTALLATION.hub.model_copy(update=fields)}}


STALE = {"stale_imports": {"peft": "0.19.1"}, "versions": {"peft": "0.22.0"}}
LATE = {"hub_endpoint": "http://127.0.0.1", "hub_endpoint_in_use": "https://huggingface.co"}
SMALL_CACHE = STORAGE.model_copy(update={"free_bytes": GIB})

HOST_CASES = [
    ("notebook-install-broken", "warning", {"host": STALE}),
    ("notebook-install-broken", "error", {"installation": {"import_errors": {"peft": "broken"}}}),
    ("old-torchao", "warning", {"host": {"versions": {"torchao": "0.10.0", "peft": "0.22.0"}}}),
    ("driver-too-old", "error", {"host": {"driver": "470.82.01"}}),
    ("4bit-product-wrong", "error", {"installation": {"product_error": 1.0}}),
    ("4bit-product-wrong", "error", {"installation": {"product_failure": "no kernel image"}}),
    ("hub-unreachable", "warning", hub(problem="refused")),
    ("hub-unreachable", "warning", hub(token="refused")),
    ("token-goes-to-mirror", "warning", hub(endpoint="http://127.0.0.1")),
    ("hub-endpoint-too-late", "warning", {"host": LATE}),
    ("disk-space-low", "warning", {"installation": {"cache": SMALL_CACHE}}),
]


@pytest.mark.parametrize(("id", "level", "keys", "changes"), CASES, ids=[case[0] for case in CASES])
def test_a_fault_draws_its_own_finding_and_no_other(id, level, keys, changes):
    found = notable(recipe(**keys), healthy_facts(**changes))
    assert {each.id: each.level for each in found.values()} == {id: level}
    assert found[id].fix or level == "fixed"


@pytest.mark.parametrize(
    ("facts", "id", "level", "changes"),
    [
        pytest.param(facts, *case, id=case[0])
        for facts, cases in ((trainer_facts, TRAINER_CASES), (host_facts, HOST_CASES))
        for case in cases
    ],
)
def test_without_a_recipe_too(facts, id, level, changes):
    found = notable(None, facts(**changes))
    assert {each.id: each.level for each in found.values()} == {id: level}
    assert found[id].fix
    assert not re.search(r"`[a-z_]+: [\w{]", found[id].fix), "a recipe's cure, without a recipe"


def test_a_kernel_that_has_started_cuda_cannot_fork():
    pair = {"gpus": ["T4", "T4"]}
    assert "notebook-launcher-fork" not in notable(None, host_facts(host=pair))
    assert "notebook-launcher-fork" in notable(None, host_facts(host=pair | {"cuda_bytes": 0}))


def test_every_check_has_a_case_on_a_route_of_its_own():
    cases = {"recipe": CASES, "trainer": TRAINER_CASES, "host": HOST_CASES}
    covered = {(case[0], route) for route, listed in cases.items() for case in listed}
    covered.add(("notebook-launcher-fork", "host"))
    assert [c.id for c in CHECKS if not any((c.id, route) in covered for route in c.routes)] == []


@pytest.mark.parametrize(
    "facts", [healthy_facts(), healthy_facts(resume=RESUME), trainer_facts(), host_facts()]
)
def test_what_is_healthy_draws_nothing(facts):
    asked = recipe() if facts.route == "recipe" else None
    assert {finding.level for finding in run_checks(facts, asked)} == {"ok"}


@pytest.mark.parametrize(
    ("capability", "kernels", "runs"),
    [
        ((6, 0), ["sm_70", "sm_75", "compute_90"], False),
        ((8, 9), ["sm_80", "sm_86"], True),
        ((12, 0), ["sm_90a", "compute_90"], True),
        ((12, 0), ["sm_90", "sm_100"], False),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_which_builds_run_on_which_cards(capability, kernels, runs):
    facts = host_facts(device={"capability": capability, "kernels": kernels})
    assert ("gpu-arch-unsupported" not in notable(None, facts)) is runs


def test_what_was_not_checked_is_not_passed():
    levels = {finding.id: finding.level for finding in run_checks(Facts(host=HOST), recipe())}
    assert levels["gc-silently-off"] == levels["adapter-frozen"] == "not_checked"


def test_an_ignored_error_stays_visible_as_a_warning():
    asked = recipe(precision="bf16", ignore=["bf16-on-old-gpu"])
    found = notable(asked, healthy_facts())["bf16-on-old-gpu"]
    assert (found.level, found.ignored) == ("warning", True)


def test_what_no_run_survives_cannot_be_ignored():
    asked = recipe(checkpointing=[99], ignore=["checkpointing-impossible"])
    assert notable(asked, healthy_facts())["checkpointing-impossible"].level == "error"
