"""Facts as they would be recorded on hardware that is not here.

Capabilities and memory sizes are NVIDIA's published ones; the model is Llama 2 7B's shape.
"""

from ftmagic import Recipe
from ftmagic.preflight.checks import run_checks
from ftmagic.preflight.planning.decide import decide
from ftmagic.records.costs import Comparison
from ftmagic.records.data import Data, SourceSummary
from ftmagic.records.facts import Device, Facts, Observed, TrainerOptions
from ftmagic.records.host import Host, HubAccess, Installation, Runtime, Storage
from ftmagic.records.model import Embeddings, Model
from ftmagic.records.trainer import Adapters, Checkpointing, OwnTrainer
from ftmagic.serving.chat import Template

GIB = 2**30


def gpu(name, capability, gib):
    total = int(gib * GIB)
    free = total - GIB // 2
    return Device(kind="cuda", name=name, capability=capability, total_bytes=total, free_bytes=free)


T4 = gpu("Tesla T4", (7, 5), 14.7)
V100 = gpu("Tesla V100-SXM2-32GB", (7, 0), 31.7)
A10G = gpu("NVIDIA A10G", (8, 6), 22.1)
H100 = gpu("NVIDIA H100 80GB HBM3", (9, 0), 79.2)
OLD_CPU = Device(kind="cpu", name="the CPU", total_bytes=64 * GIB, free_bytes=60 * GIB)
NEW_CPU = OLD_CPU.model_copy(update={"bf16_instructions": True})
M1 = Device(kind="mps", name="Apple M1 Max", total_bytes=48 * GIB, free_bytes=40 * GIB)

HOST = Host(runtime=Runtime(name="local"))
STORAGE = Storage(path="/runs", lasting=True, free_bytes=500 * GIB)
OWN_TRAINER = OwnTrainer(
    name="SFTTrainer",
    checkpointing=Checkpointing(reads_on=True, will_enable=True),
    adapters=Adapters(tensors=448, trainable=448, rank=16, alpha=32, targets=["q_proj"]),
    flagged_precision="fp16",
    mixed_precision="fp16",
    quantized_compute="fp16",
    trainable_dtypes=["fp32"],
    placement=["cuda:0"],
    moves_model=False,
    attention="sdpa",
    has_sdpa=True,
    checkpoints_kept=2,
)
INSTALLATION = Installation(
    torch_cuda="12.8",
    product_error=0.09,
    cache=STORAGE,
    hub=HubAccess(endpoint="https://huggingface.co", token="accepted"),
)
LLAMA_7B = Model(
    name="llama-7b",
    architecture="LlamaForCausalLM",
    parameters=6_738_415_616,
    linear_parameters=6_476_005_376,
    adapter_parameters=39_976_960,
    layers=32,
    hidden_size=4096,
    layer_width=42_496,
    vocabulary=32_000,
    context=4096,
    linear_names=["q_proj", "k_proj", "v_proj"],
)
DATA = Data(
    rows=1000, conversations=1000, tokens=600_000, trained_tokens=200_000, longest=1024,
    max_length=1024, template=Template(stop_ids=[2], stop_token="</s>"),
)  # fmt: skip


def recipe(**keys):
    return Recipe(model="llama-7b", data="rows.jsonl", **keys)


def healthy_facts(asked=None, on=T4, **changes):
    """A run in which all is well. Each change is a dict of fields for one part of the facts."""
    plan = decide(asked or recipe(checkpointing="on"), on, LLAMA_7B, DATA)
    observed = Observed(
        steps=2,
        rows=2,
        row_length=1024,
        losses=[2.0, 1.9],
        seconds=5,
        layers=32,
        recomputed=plan.checkpointed,
        stored_bytes={"nf4": 3 * GIB, plan.precision: GIB // 2},
        compute_dtypes=[plan.precision],
        autocast=None if plan.precision == "fp32" else plan.precision,
        adapter_dtypes=["fp32"],
        scaler=plan.precision == "fp16",
        devices=[plan.device],
        wrapper=None,
        trainable_parameters=LLAMA_7B.adapter_parameters,
        trainable_tensors=448,
        peak_bytes=6 * GIB,
        peak_method="tensors",
    )
    parts = {
        "host": HOST,
        "storage": STORAGE,
        "device": on,
        "options": TrainerOptions(trl_version="1.20.0"),
        "model": LLAMA_7B,
        "data": DATA,
        "plan": plan,
        "embeddings": Embeddings(untrained=[]),
        "comparison": Comparison(difference=1e-6),
        "observed": observed,
    }
    changed = {name: part.model_copy(update=changes.get(name)) for name, part in parts.items()}
    optional = ("resume", "sampled", "answers", "teaching", "correcting")
    changed |= {name: changes.get(name) for name in optional}
    changed["failed_speedups"] = changes.get("failed_speedups", {})
    source = SourceSummary(name="rows.jsonl", shape="messages", rows=1000)
    return Facts(sources=changes.get("sources", [source]), **changed)


def trainer_facts(**changes):
    """The same run, as the user's own trainer."""
    facts = healthy_facts(**changes)
    parts = facts.plan.memory.by_component
    memory = facts.plan.memory.model_copy(update={"by_component": {"trained": GIB // 8} | parts})
    own = {
        "route": "trainer",
        "plan": facts.plan.model_copy(update={"memory": memory}),
        "trainer": OWN_TRAINER.model_copy(update=changes.get("trainer")),
    }
    return facts.model_copy(update=own | changes.get("facts", {}))


def host_facts(**changes):
    facts = healthy_facts(**changes)
    installation = INSTALLATION.model_copy(update=changes.get("installation"))
    return Facts(route="host", host=facts.host, device=facts.device, installation=installation)


def notable(asked, facts):
    """The findings that are neither passes nor unchecked, by id."""
    findings = run_checks(facts, asked)
    return {f.id: f for f in findings if f.level not in ("ok", "not_checked")}
