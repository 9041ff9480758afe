import dataclasses
import random
from importlib import import_module
from pathlib import Path

import pytest
import yaml

import ftmagic
from ftmagic.api.views.imported import ImportView, with_its_notes
from ftmagic.importers import axolotl, llamafactory, trl
from ftmagic.importers.source_keys import known
from ftmagic.methods import METHODS
from ftmagic.recipe.trainer_keys import INERT_FIELDS, OWNED_FIELDS
from ftmagic.ui.cli import main
from tests.support.importing import Import, source
from tests.support.kernels import write_recipe
from tests.support.tiny import colour_rows

CONFIGS = {"llamafactory.yaml": "LLaMA-Factory", "axolotl.yml": "Axolotl", "trl_sft.yaml": "TRL"}


@pytest.fixture(autouse=True)
def rows(isolated):
    write_recipe("unused", colour_rows())


def llamafactory_with(extra, **options):
    keys = yaml.safe_load(source("llamafactory.yaml")) | yaml.safe_load(extra)
    return Import("a.yaml", yaml.safe_dump(keys), **options)


@pytest.mark.parametrize(("name", "tool"), CONFIGS.items())
def test_each_key_has_one_note_and_the_recipe_trains(name, tool, tiny_model, in_process):
    imported = Import(name)
    assert imported.result.tool == tool
    for key in yaml.safe_load(source(name)):
        assert imported.note(key).remark
    assert not imported.keys("not a key") + imported.keys("to fill in")
    small = {"model": tiny_model, "precision": "fp32"} | (
        {"data": "rows.jsonl"} if tool == "TRL" else {}
    )
    run = ftmagic.train(ftmagic.Recipe(**imported.values | small))
    assert run.history.loss.notna().sum() == {"LLaMA-Factory": 4, "Axolotl": 3, "TRL": 2}[tool]
    if tool == "LLaMA-Factory":  # a quarter of four steps warms up, and then the cosine falls
        assert run.history.learning_rate.tolist() == pytest.approx([0, 1e-4, 7.5e-5, 2.5e-5])


@pytest.mark.parametrize(("written", "held_out"), [("0.1", 0.1), ("4", 4), ("4.0", 4)])
def test_evaluation_rows_are_a_share_or_a_count(written, held_out):
    text = source("axolotl.yml").replace("val_set_size: 0.25", f"val_set_size: {written}")
    found = ftmagic.Recipe.from_yaml(Import("sized.yml", text).result.recipe).eval_data
    assert (found, type(found)) == (held_out, type(held_out))


def test_the_experiment_stays_the_same_and_the_hardware_is_left_to_the_plan():
    imported = Import("llamafactory.yaml")
    recipe = ftmagic.Recipe.from_yaml(imported.result.recipe)
    assert (recipe.lora.r, recipe.lora.alpha, recipe.batch_size, recipe.epochs) == (8, 16, 6, 2)
    assert (recipe.data[0].source, recipe.data[0].limit, recipe.eval_data) == (
        "./rows.jsonl",
        12,
        "none",
    )
    assert (recipe.precision, recipe.strategy, recipe.trust_remote_code) == ("auto", "ddp", False)
    assert {"bf16", "flash_attn", "deepspeed", "trust_remote_code"} <= set(imported.keys("auto"))
    assert "1 device, as assumed" in imported.note("per_device_train_batch_size").remark
    assert Import("llamafactory.yaml", devices=4).values["batch_size"] == "24"
    assert Import("trl_sft.yaml").values["batch_size"] == "8"
    assert Import("axolotl.yml").note("sample_packing").fate == "not supported"


@pytest.mark.parametrize(
    ("extra", "asked"),
    [
        ("gradient_checkpointing: false", "on"),
        ("{gradient_checkpointing: true, disable_gradient_checkpointing: true}", "off"),
        ("use_unsloth_gc: true", "offload"),
    ],
)
def test_llamafactory_recomputes_unless_its_own_switch_says_otherwise(extra, asked):
    assert llamafactory_with(extra).values["checkpointing"] == asked


def test_invented_keys_are_named_with_what_was_meant():
    imported = llamafactory_with(
        "{use_gradient_checkpointing: false, gradient_checkpointing_layers: [0, 2], lora_rnak: 4}"
    )
    assert len(imported.keys("not a key")) == 3
    assert "`disable_gradient_checkpointing`" in imported.note("use_gradient_checkpointing").remark
    assert "`checkpointing: [0, 2]`" in imported.note("gradient_checkpointing_layers").remark
    assert "`lora_rank`" in imported.note("lora_rnak").remark
    assert imported.values["checkpointing"] == "on"


def test_a_name_resolves_through_the_data_sets_file_or_is_left_to_fill_in():
    pairs = llamafactory_with("{stage: dpo, dataset: pairs, pref_beta: 0.3}").values
    assert pairs["data"] == {"source": "example/pairs", "split": "train_prefs", "limit": "12"}
    assert (pairs["method"], pairs["trainer"]["beta"]) == ("dpo", 0.3)
    misspelt = llamafactory_with("dataset: colour")
    assert "Did you mean `colours`?" in misspelt.note("dataset").remark
    with pytest.raises(ftmagic.RecipeError, match="`data` is still to be filled in"):
        ftmagic.Recipe.from_yaml(misspelt.result.recipe)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.yaml", source("llamafactory.yaml", **{"stage: sft": "stage: ppo"}), "PPO"),
        (
            "a.yaml",
            source("llamafactory.yaml", **{"stage: sft": "stage: dpo\npref_loss: orpo"}),
            "ORPO",
        ),
        ("a.yaml", source("axolotl.yml") + "rl: simpo", "SimPO"),
        ("a.yaml", source("axolotl.yml") + "rl: DPO", "Write `rl: dpo`"),
        ("a.yaml", source("llamafactory.yaml", **{"stage: sft": "stage: SFT"}), "`stage: sft`"),
        ("a.yaml", source("trl_sft.yaml", assistant_only_loss="cpo_alpha"), "CPO"),
        ("a.yaml", "model: a/b\ndata: rows.jsonl", "an ftmagic recipe already"),
        ("a.yaml", "name: CI\non: push", "names no model"),
        ("a.yaml", "base_model: [", "cannot be read as a config"),
        ("a.yaml", "", "names no model"),
    ],
    ids=range(10),
)
def test_what_cannot_be_imported_is_refused_by_name(name, text, words):
    with pytest.raises(ftmagic.FtmagicError, match=words):
        Import(name, text)


def test_tokens_and_markup_do_not_pass():
    token = "hf_" + "a1" * 17
    extra = f'{{hf_hub_token: {token}, run_name: {token}, "<script>\\ntrust_remote_code: true": 1}}'
    view = ImportView(imported := llamafactory_with(extra).result)
    assert token not in repr(view) + view._repr_html_()
    assert "<script>" not in view._repr_html_()
    assert not ftmagic.Recipe.from_yaml(with_its_notes(imported)).trust_remote_code


def test_the_command_prints_a_recipe_and_the_magic_writes_a_cell(shell, capsys):
    Import("axolotl.yml")
    assert main(["import", "axolotl.yml", "--devices", "2"]) == 0
    printed = capsys.readouterr()
    assert ftmagic.Recipe.from_yaml(printed.out).batch_size == 8
    assert "# Not supported:" in printed.out
    assert printed.err.startswith("IMPORTED")
    view = shell.run_cell("%finetune import axolotl.yml").result
    assert shell.rl_next_input == view.cell.rstrip()
    assert view.cell.startswith("%%finetune\n")
    assert main(["import", "absent.yaml"]) == 1


ODD_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    2.5,
    "",
    "x",
    "a,b",
    "$v",
    [],
    [1, "a"],
    {},
    {"a": [1]},
    [{}],
]


@pytest.mark.parametrize("name", CONFIGS)
def test_any_value_under_any_key_gives_notes_or_a_refusal(name):
    draw, usual = random.Random(name), yaml.safe_load(source(name))
    tool = {"LLaMA-Factory": llamafactory, "Axolotl": axolotl, "TRL": trl}[CONFIGS[name]]
    read = [key for key, rule in tool.vocabulary().rules.items() if rule.fate == "translated"]
    accounted = 0
    for _ in range(150):
        keys = usual | {key: draw.choice(ODD_VALUES) for key in draw.sample(read, 3)}
        try:
            imported = Import(name, yaml.safe_dump(keys))
        except ftmagic.FtmagicError as error:
            assert error.findings[0].id.startswith("import-"), keys  # noqa: PT017
            continue
        assert keys.keys() <= {each.key for each in imported.result.notes}
        assert "trust_remote_code" not in imported.values
        accounted += 1
    assert accounted > 75


@pytest.mark.parametrize("method", METHODS)
def test_the_tables_know_every_field_of_the_installed_trl(method):
    config = getattr(import_module("trl"), METHODS[method].trl_name("Config"))
    fields = {f.name for f in dataclasses.fields(config) if f.init}
    rules = known(*trl.groups_of(method)).rules
    assert fields - rules.keys() == set()
    carried = {name for name, rule in rules.items() if rule.fate == "carried"}
    assert carried - fields == set()
    assert carried.isdisjoint({*OWNED_FIELDS, *INERT_FIELDS})


@pytest.mark.parametrize(
    ("written", "line"),
    [
        ("per_device_train_batch_size: 2\ngradient_accumulation_steps: 8", "batch_size: 16"),
        ("lora_rank: 8\nlora_alpha: 16", "lora: {r: 8, alpha: 16}"),
        ("lora: {r: 4, lora_alpha: 8}", "lora: {r: 4, alpha: 8}"),
        ("cutoff_len: 2048", "max_length: 2048"),
        ("bf16: true", "precision: bf16"),
        ("num_train_epochs: 3", "epochs: 3"),
        ("warmup_ratio: 0.1", "trainer: {warmup_steps: 0.1}"),
        ("use_gradient_checkpointing: unsloth", "checkpointing: offload"),
    ],
)
def test_a_foreign_key_in_a_recipe_gets_our_line(written, line):
    start = Path("recipe.yaml").read_text().replace("precision: fp32", "").replace("unused", "a/b")
    with pytest.raises(ftmagic.RecipeError) as raised:
        ftmagic.Recipe.from_yaml(start + written)
    assert {each.fix.split("`")[1] for each in raised.value.findings} == {line}
    assert ftmagic.Recipe.from_yaml(start + line)


def test_a_foreign_name_of_the_model_is_one_mistake():
    with pytest.raises(ftmagic.RecipeError) as raised:
        ftmagic.Recipe(model_name_or_path="a/b", data="rows.jsonl")
    assert [each.fix for each in raised.value.findings] == ["Write `model: a/b` instead."]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.yaml",
            source(
                "llamafactory.yaml",
                **{"stage: sft": "stage: kto\npref_beta: 0.2\nkto_rejected_weight: 1.5"},
            ),
        ),
        ("a.yaml", source("axolotl.yml") + "rl: kto\nrl_beta: 0.2\nkto_undesirable_weight: 1.5"),
        (
            "a.yaml",
            source(
                "trl_sft.yaml",
                **{"assistant_only_loss: true": "beta: 0.2\nundesirable_weight: 1.5"},
            ),
        ),
        (
            "a.py",
            "from trl import KTOConfig, KTOTrainer\nfrom datasets import load_dataset\n"
            "rows = load_dataset('trl-lib/kto-mix-14k', split='train')\n"
            "KTOTrainer('a/b', None, KTOConfig(beta=0.2, undesirable_weight=1.5), rows).train()",
        ),
    ],
    ids=["LLaMA-Factory", "Axolotl", "TRL's command", "a script"],
)
def test_kto_is_carried_over(name, text):
    imported = Import(name, text)
    assert imported.values["method"] == "kto"
    recipe = ftmagic.Recipe.from_yaml(imported.result.recipe)
    assert (recipe.trainer["beta"], recipe.trainer["undesirable_weight"]) == (0.2, 1.5)
    assert imported.keys("not a key") == []


@pytest.mark.parametrize(
    ("name", "extra", "template", "tokens"),
    [
        ("llamafactory.yaml", "{template: chatml, add_special_tokens: '<a>, <b>'}", "chatml", 2),
        ("axolotl.yml", "{chat_template: chatml, tokens: [<a>]}", "chatml", 1),
        ("trl_sft.yaml", "{chat_template_path: acme/chat}", "acme/chat", 0),
    ],
)
def test_a_template_and_added_tokens_are_carried_over(name, extra, template, tokens):
    keys = yaml.safe_load(source(name)) | yaml.safe_load(extra)
    values = Import(name, yaml.safe_dump(keys)).values
    assert values["chat_template"] == template
    assert list(values.get("special_tokens", ())) == ["<a>", "<b>"][:tokens]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llamafactory.yaml", "use_rslora use_dora additional_target"),
        ("axolotl.yml", "peft_use_rslora peft_use_dora lora_modules_to_save"),
        ("trl_sft.yaml", "use_rslora use_dora lora_modules_to_save"),
    ],
)
def test_loras_variants_are_carried_over(name, keys):
    asked = dict(zip(keys.split(), (True, True, ["lm_head"]), strict=True))
    imported = Import(name, yaml.safe_dump(yaml.safe_load(source(name)) | asked))
    lora = ftmagic.Recipe(**imported.values).lora
    assert (lora.use_rslora, lora.use_dora, lora.modules_to_save) == (True, True, ("lm_head",))


@pytest.mark.parametrize(
    ("lines", "key", "value"),
    [
        ("wandb_project: support", "tracking", "wandb"),
        ("use_mlflow: true\nuse_tensorboard: true", "tracking", ["mlflow", "tensorboard"]),
        ("use_wandb: false", "tracking", None),
        ("image_size: 384", "image_size", "384"),
        ("image_size: [384, 512]", "image_size", None),
    ],
)
def test_axolotls_trackers_and_image_size_are_carried(lines, key, value):
    imported = Import("axolotl.yml", source("axolotl.yml", **{"wandb_project:": lines}))
    assert imported.values.get(key) == value
