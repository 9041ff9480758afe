import random
import re

import pytest

from ftmagic.host.diagnosis.explain import diagnose
from ftmagic.host.diagnosis.known import KNOWN
from ftmagic.host.diagnosis.memory import Load
from ftmagic.host.diagnosis.renamed import explain_renamed
from tests.support import own
from tests.support.recorded import GIB

NEW_OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total "
    "capacity of 14.75 GiB of which 512.00 MiB is free. Process 7 has 14.25 GiB memory in use. Of "
    "the allocated memory {} GiB is allocated by PyTorch, and {} GiB is reserved by PyTorch but "
    "unallocated."
)
OLD_OOM = (
    "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 14.75 GiB total "
    "capacity; 13.90 GiB already allocated; 6.81 MiB free; 13.91 GiB reserved in total by PyTorch)"
)
OLD_CELL = """\
from trl import SFTConfig, SFTTrainer
options = dict(overwrite_output_dir=True)
arguments = SFTConfig("out", evaluation_strategy="steps", **options,
                      warmup_ratio=0.03)
trainer = SFTTrainer(model, args=arguments, tokenizer=tok, max_seq_length=512)
other(tokenizer=tok)
"""


def explained(shell, line=""):
    return " ".join(repr(shell.run_cell(f"%finetune explain {line}").result).split())


@pytest.mark.parametrize(
    ("id", "code"),
    [
        ("accelerator-state-reset", "t = sft_trainer(m); SFTConfig('o', bf16=False); t.train()"),
        ("folklore-variables", "base_model(m)._set_static_graph()"),
        ("lora-targets-unmatched", "with_lora(base_model(m), target_modules=['qkv'])"),
        ("yaml-number-as-string", "sft_trainer(m, learning_rate='2e-4').train()"),
        ("truncation-removes-answer", "sft_trainer(m, max_length=2).train()"),
        ("assistant-mask-empty", "sft_trainer(m, assistant_only_loss=True)"),
        ("adapter-frozen", "plain_trainer(m, base_model(m, four_bit=True))"),
        ("vocab-resize-mismatch", "base_model(m)(torch.tensor([[9999]]))"),
        ("gc-no-grads", "plain_trainer(m, with_lora(base_model(m)).requires_grad_(False)).train()"),
        (
            "no-chat-template",
            "AutoTokenizer.from_pretrained(m, chat_template=None).apply_chat_template([{}])",
        ),
        ("stray-distributed-env", "torch.distributed.barrier()"),
        ("version-mismatch", "from trl import DataCollatorForCompletionOnlyLM"),
        ("out-of-memory", "torch.empty(2**60, dtype=torch.uint8)"),
        ("gated-model", "AutoTokenizer.from_pretrained('tests/closed')"),
    ],
)
def test_what_the_installed_libraries_really_raise(shell, hub, tiny_model, id, code):
    hub.add("tests/closed", tiny_model, token="not-given")
    shell.push({name: value for name, value in vars(own).items() if name[0] != "_"})
    shell.push({"m": tiny_model})
    shell.run_cell("%xmode minimal")
    assert shell.run_cell(code).error_in_exec
    assert f"[{id}]" in explained(shell)


@pytest.mark.parametrize("first_line", ["", "%%finetune --python\n"])
def test_every_old_name_in_the_cell_is_listed_with_its_line(shell, first_line):
    shell.run_cell(first_line + OLD_CELL, store_history=True)
    listed = re.findall(r"line (\d): `(\w+)` is now", said := explained(shell))
    gone = [(3, "evaluation_strategy"), (5, "max_seq_length"), (5, "tokenizer")]
    if not own.IS_TRANSFORMERS_4:  # which still takes these
        gone = sorted([*gone, (2, "overwrite_output_dir"), (4, "warmup_ratio")])
    assert [(int(line) - bool(first_line), name) for line, name in listed] == gone
    assert "`SFTConfig(max_length=512)`" in said
    pasted = "TypeError: SFTTrainer.__init__() got an unexpected keyword argument 'tokenizer'"
    assert "`processing_class=tok`" in explained(shell, pasted)


def test_a_renamed_argument_without_its_cell():
    pasted = "{}.__init__() got an unexpected keyword argument '{}'"
    assert "`max_length=...`" in diagnose(pasted.format("SFTConfig", "max_seq_length")).fix
    assert "BitsAndBytes" in diagnose(pasted.format("LlamaForCausalLM", "load_in_4bit")).fix
    assert diagnose(pasted.format("TheirOwnClass", "tokenizer")) is None


def test_out_of_memory_is_read_in_both_wordings():
    assert "at least 1.5 GiB too little" in diagnose(NEW_OOM.format(13.9, 0.1)).message
    assert "at least 13 MiB too little" in diagnose(OLD_OOM).message
    assert "other notebooks" in diagnose(NEW_OOM.format(5.0, 0.1)).fix
    assert "expandable_segments" in diagnose(NEW_OOM.format(11.0, 3.0)).fix
    assert not re.search("other notebooks|expandable", diagnose(NEW_OOM.format(13.9, 0.1)).fix)


def test_what_would_fit_keeps_the_batch():
    load = Load(weight_bytes=13 * GIB, rows=12, accumulation=2, checkpointing=True, quantized=True)
    fix = diagnose(NEW_OOM.format(13.9, 0.1), load=load).fix
    assert "per_device_train_batch_size=6, gradient_accumulation_steps=4" in fix
    assert "memory_limit" in diagnose(NEW_OOM.format(13.9, 0.1), in_recipe=True).fix


def test_the_failing_trainer_is_read_from_the_traceback(shell, tiny_model):
    def run_out(*args, **kwargs):
        raise RuntimeError(OLD_OOM)

    shell.push({"trainer": own.plain_trainer(tiny_model, parts={"compute_loss_func": run_out})})
    shell.run_cell("%xmode minimal")
    shell.run_cell("trainer.train()")
    assert "per_device_train_batch_size=2, gradient_accumulation_steps=2" in explained(shell)


def test_what_is_not_known_is_said_not_to_be(shell):
    assert explained(shell).startswith("NOTHING TO EXPLAIN")
    shell.run_cell("message = 'CUDA out of memory'; 1 / 0")
    assert explained(shell).startswith("NOT KNOWN")
    assert "ZeroDivisionError" in explained(shell)


def test_a_pasted_message_stays_text_and_loses_its_token(shell):
    pasted = f"ValueError: it's <script>{{{{ 7 * 7 }}}}</script>\n hf_{'a' * 34} $x {{y}}"
    note = shell.run_cell(f"%%finetune explain\n{pasted}").result
    assert "&lt;script&gt;{{ 7 * 7 }}" in note._repr_html_()
    assert "hf_aaa" not in explained(shell, pasted.replace("\n", ""))


@pytest.mark.usefixtures("in_process")
def test_a_failed_run_is_explained_the_same_way(shell, recipe, monkeypatch):
    def run_out(*args, **options):
        raise RuntimeError(OLD_OOM)

    monkeypatch.setattr("ftmagic.runs.worker.verify.run_trial", run_out)
    shell.push({"m": recipe().model, "rows": [{"text": "a b"}]})
    shell.run_cell("%%finetune tried\nmodel: $m\ndata: $rows")
    assert "at least 13 MiB too little" in explained(shell)
    assert explained(shell, "tried") == explained(shell)


def test_every_pattern_compiles_and_each_cure_differs_from_its_cause():
    assert all(re.compile(each.pattern) and each.cure != each.cause for each in KNOWN)


def test_mangled_messages_and_cells_never_crash_it():
    chance = random.Random(0)
    refusal = "f() got an unexpected keyword argument 'tokenizer'"
    for _ in range(500):
        text = chance.choice(
            [NEW_OOM.format(1.5, 2), OLD_OOM, OLD_CELL, "a = dict(**a)\nTrainer(**a)"]
        )
        start, end = sorted(chance.choices(range(len(text)), k=2))
        mangled = text[:start] + chance.choice(["", ".", "0", "\0", "\n("]) + text[end:]
        found = diagnose(mangled)
        assert (found is not None) == bool(re.search("out of memory|OutOfMemoryError", mangled))
        assert "processing_class" in explain_renamed(refusal, mangled).fix
