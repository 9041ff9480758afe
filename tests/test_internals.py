"""Libraries' private names stand in one module, and are still where it takes them to be."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers

import ftmagic
from ftmagic.host import internals

SOURCES = {
    path: ast.parse(path.read_bytes()) for path in Path(ftmagic.__file__).parent.rglob("*.py")
}
INTERNALS = SOURCES.pop(Path(internals.__file__))
IS_VERSION_4 = transformers.__version__.startswith("4.")

HOMES = {
    "torch": "_C",
    "torch.autograd": "_autograd _enable_record_function",
    "torch._ops": "_schema",
    "torch.utils.flop_counter": "_flash_attention_forward _flash_attention_backward "
    "_efficient_attention_forward _efficient_attention_backward",
    "torch._decomp.decompositions": "_softmax_backward_data _fused_rms_norm",
    "torch._subclasses.fake_tensor": "_subclasses",
    "torch._subclasses.functional_tensor": "_python_dispatch",
    "torch.cpu": "_is_avx512_bf16_supported",
    "torch.nn.modules.module": "_forward_hooks",
    "torch.nn.parallel.distributed": "_remove_autograd_hooks",
    "accelerate.state": "_shared_state _cpu _reset_state _mixed_precision _from_accelerator",
    "accelerate.accelerator": "_is_accelerate_prepared _original_forward",
    "transformers.configuration_utils": "_attn_implementation _pre_quantization_dtype",
    "transformers.modeling_utils": "_supports_sdpa _gradient_checkpointing_func _loss_function",
    "transformers.training_args": "_setup_devices _n_gpu _apply_legacy_fsdp_to_config",
    "transformers.trainer": "_prepare_inputs _created_lr_scheduler",
    "accelerate.utils.other": "_core _reconstruct",  # numpy's, as pickles name them
    "transformers.utils.logging": "_tqdm_active",
    "transformers.integrations.integration_utils": "_initialized _auto_end_run",
    "bitsandbytes": "_functions",
    "huggingface_hub.utils": "_auth",
    "huggingface_hub.utils._auth": "_IS_GOOGLE_COLAB_CHECKED",
    "trl.kernels.chunked_logprob": "_TRITON_AVAILABLE",
    "trl.trainer.dpo_trainer": "_prepare_dataset _precompute_ref_logps _metrics",
    "trl.trainer.grpo_trainer": "_logs _metrics _generate_and_score_completions "
    "_calculate_rewards _generate_single_turn _tokenize_prompts _prepare_inputs",
    "mlflow.utils.autologging_utils": "_AUTOLOGGING_GLOBALLY_DISABLED",
    "mlflow.tracking.client": "_tracking_client",
    "mlflow.tracking.fluent": "_get_experiment_id",
}
# Each tells two versions apart, or is used on only one side of that.
ABSENT_HERE = {
    "_apply_legacy_fsdp_to_config" if IS_VERSION_4 else "_pre_quantization_dtype",
    "_is_avx512_bf16_supported" * hasattr(torch.cpu, "get_capabilities"),
}
# Of Python itself, of data formats and of IPython before 8.6; and ends of names.
NOT_A_LIBRARYS = {
    "_exit", "_getframe", "_initializing", "_collections_abc", "_type", "_delta_log", "_complete",
    "_strategy", "_dataset", "_files", "_kwargs", "_mask", "_exact",
}  # fmt: skip


def names_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=text) | ast.keyword(arg=str(text)) | ast.alias(text):
                yield from private(text)
            case ast.Constant(str(text)) | ast.ImportFrom(str(text)):
                yield from private(text) if re.fullmatch(r"[\w.]+", text) else ()


def private(dotted):
    return (part for part in dotted.split(".") if re.fullmatch("_[A-Za-z]\\w*", part))


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name
            case ast.Assign([ast.Name(name)]):
                yield name


def test_no_other_module_uses_one():
    ours = {name for tree in SOURCES.values() for name in defined_in(tree)}
    used = {(path.name, name) for path, tree in SOURCES.items() for name in names_in(tree)}
    assert {pair for pair in used if pair[1] not in ours | NOT_A_LIBRARYS} == set()
    assert ours.isdisjoint(" ".join(HOMES.values()).split()), "an override belongs in `internals`"


def test_each_has_its_home_here():
    used = {*names_in(INTERNALS), *private(".".join(defined_in(INTERNALS)))}
    assert used == set(" ".join(HOMES.values()).split())


@pytest.mark.parametrize("module", HOMES)
def test_none_has_moved(module):
    words = set(re.findall(r"\w+", inspect.getsource(import_module(module))))
    assert set(HOMES[module].split()) - ABSENT_HERE - words == set()
