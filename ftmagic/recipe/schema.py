"""Every recipe key: its type, its default, its help, and whether it is experiment or execution."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
)

from ftmagic.messages import code, listing
from ftmagic.methods import DEFAULT_METHOD, METHODS
from ftmagic.recipe.labelling import Corrections, Labels, MaybeTeacher, label_as_text
from ftmagic.recipe.sources import Columns, EvalData, Section, Sources
from ftmagic.recipe.trainer_keys import without_secrets
from ftmagic.recipe.values import (
    OFF_WORDS,
    ON_WORDS,
    Address,
    Budget,
    Callbacks,
    Count,
    Duration,
    Index,
    Key,
    Metrics,
    Models,
    Names,
    Place,
    Positive,
    Rewards,
    SizeOrAuto,
    Sweep,
    Text,
    spelling,
)
from ftmagic.records.facts import Strategy
from ftmagic.records.ladder import AUTO

_WHOLE = "a whole number above 0"
_SWITCH = "`true` or `false`"
_Tracker = Literal["mlflow", "tensorboard", "wandb"]


if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[*METHODS]


def _choice(kind: Literal["experiment", "execution"], help: str, *choices: str) -> Key:
    return Key(kind, code(choices, "or"), help, choices)


def _for_the_template_alone(options: dict[str, object]) -> dict[str, object]:
    reserved = (
        "add_generation_prompt chat_template continue_final_message conversation messages "
        "return_assistant_tokens_mask return_dict return_tensors tokenize tools"
    )
    if taken := sorted(options.keys() & reserved.split()):
        raise ValueError(f"must not hold {code(taken)}, which ftmagic sets row by row.")
    return options


def _names_a_template(name: str) -> str:
    if "{{" in name or "{%" in name:
        raise ValueError("must name a template, and not hold one. Save it as a `.jinja` file.")
    return word if (word := name.strip().lower()) in ("auto", "chatml") else name


def _each_once(tokens: tuple[str, ...]) -> tuple[str, ...]:
    if not all(map(str.strip, tokens)):
        raise ValueError("must not hold a token of spaces alone.")
    return tuple(dict.fromkeys(tokens))


class Lora(Section):
    r: Annotated[Count, Key("experiment", _WHOLE, "The adapters' rank.")] = 16
    alpha: Annotated[
        Positive, Key("experiment", "a number above 0", "Adapters are scaled by alpha / r.")
    ] = 32
    dropout: Annotated[
        float,
        Field(ge=0, lt=1),
        Key("experiment", "a number from 0 to below 1", "Dropout on the adapters' input."),
    ] = 0
    targets: Annotated[
        Names,
        Field(min_length=1),
        Key("experiment", "`all-linear` or a list of layer names", "Which layers get an adapter."),
    ] = ("all-linear",)
    experts: Annotated[
        bool,
        Key(
            "experiment",
            _SWITCH,
            "Whether the experts of a mixture-of-experts model get adapters too.",
        ),
    ] = False
    vision: Annotated[
        bool,
        Key(
            "experiment",
            _SWITCH,
            "Whether the vision encoder gets adapters too. This needs rows with images.",
        ),
    ] = False
    use_rslora: Annotated[
        bool,
        Key(
            "experiment",
            _SWITCH,
            "Whether adapters are scaled by alpha over the square root of r (rsLoRA).",
        ),
    ] = False
    use_dora: Annotated[
        bool,
        Key("experiment", _SWITCH, "Whether the magnitude of each weight is trained too (DoRA)."),
    ] = False
    modules_to_save: Annotated[
        Names,
        Key(
            "experiment",
            "a list of names, such as `[embed_tokens, lm_head]`",
            "Embeddings, the head or norms that are trained in full, and saved in the adapter.",
        ),
    ] = ()


class CheckpointedLayers(Section):
    layers: Annotated[
        Literal["all"] | tuple[Index, ...],
        spelling(all=ON_WORDS),
        Key(
            "execution", "`all` or a list of layers", "The layers that use gradient checkpointing."
        ),
    ] = "all"
    offload: Annotated[
        bool,
        Key(
            "execution",
            "`true` or `false`",
            "Whether the inputs of those layers are kept in CPU memory.",
        ),
    ] = False


class RecipeKeys(Section):
    method: Annotated[
        MethodName,
        spelling(),
        _choice(
            "experiment",
            f"Learn from {listing((each.learns_from for each in METHODS.values()), 'or')}.",
            *METHODS,
        ),
    ] = DEFAULT_METHOD.name
    model: Annotated[
        Models,
        Key(
            "experiment",
            "`auto`, a Hub id, a folder, a `$run`, or a list of models",
            "The language model or encoder to tune, or a run to tune further. `auto` finds the "
            "best model for the table. With a list, the best of those models is kept.",
        ),
    ] = AUTO
    budget: Annotated[
        Budget,
        Key(
            "experiment",
            "`auto` or a time such as `10min`",
            "The time that comparing models may take. `auto` is 4 to 30 minutes on a CPU, "
            "depending on the table's size, and 30 minutes on a GPU. Your own list of models has "
            "no limit.",
        ),
    ] = "auto"
    revision: Annotated[
        Text | None, Key("experiment", "a branch, tag or commit", "The model's version on the Hub.")
    ] = None
    data: Annotated[
        Sources,
        Key(
            "experiment",
            "a source (a file, folder, glob, Hub id, `table:NAME` or `$variable`), "
            "`{source: ..., limit: ...}`, or a list of either",
            "The rows to train on.",
        ),
    ]
    eval_data: Annotated[
        EvalData,
        Key(
            "experiment",
            "`auto`, `none`, a share between 0 and 1, a number of rows, `{group: COLUMN}`, "
            "`{latest: COLUMN}`, or a source as in `data`",
            "The rows that the model is scored on. `auto` holds out a tenth to a fifth of `data`, "
            "and nothing if `data` has fewer than 100 different prompts.",
        ),
    ] = "auto"
    columns: Annotated[
        Columns | None,
        Key(
            "experiment",
            "a map such as `{prompt: text, completion: category}`",
            "The role of each column. You need this key if ftmagic does not recognise the "
            "columns' names. `prompt` and `completion` can each be a list of columns.",
        ),
    ] = None
    labels: Annotated[
        Labels,
        Key(
            "experiment",
            "`auto`, a list, or a map such as `{billing: Charges, delivery: Lost parcels}`",
            "The labels or tags that an answer may have. A teacher is told their descriptions.",
        ),
    ] = "auto"
    teacher: Annotated[
        MaybeTeacher,
        Key(
            "experiment",
            "`{model: NAME, endpoint: URL}`, `databricks:ENDPOINT`, a Hub id, a folder, a `$run` "
            "or a `$function`",
            "The model or function that labels the rows that have no answer.",
        ),
    ] = None
    corrections: Annotated[
        Corrections,
        Key(
            "experiment",
            "a source as in `data`, such as the file that `review` writes",
            "A table whose answers replace those of the rows with the same prompt.",
        ),
    ] = ()
    system: Annotated[
        Text | None,
        Key(
            "experiment",
            "text",
            "The system prompt for rows that have none. `generate` and a teacher use it too.",
        ),
    ] = None
    chat_template: Annotated[
        Place,
        AfterValidator(_names_a_template),
        Key(
            "experiment",
            "`auto`, `chatml`, a model's Hub id or folder, or a `.jinja` file",
            "The template that turns a conversation into text. `auto` is the model's own. "
            "`chatml` is a built-in template that supports tools and reasoning.",
        ),
    ] = "auto"
    special_tokens: Annotated[
        Names,
        AfterValidator(_each_once),
        Key(
            "experiment",
            'a list of tokens, such as `["<answer>", "</answer>"]`',
            "Tokens to add to the vocabulary. Their embeddings are trained, even with LoRA.",
        ),
    ] = ()
    template_options: Annotated[
        dict[str, JsonValue],
        AfterValidator(_for_the_template_alone),
        Key(
            "experiment",
            "a map of plain values, such as `{enable_thinking: on}`",
            "Arguments of the chat template, the same in training and in `generate`.",
        ),
    ] = {}
    train_on: Annotated[
        Literal["auto", "answers", "last_answer", "everything"],
        spelling(),
        _choice(
            "experiment",
            "The tokens that the model learns from. `auto` is the answers, or for plain text "
            "every token.",
            *("auto", "answers", "last_answer", "everything"),
        ),
    ] = "auto"
    max_length: Annotated[
        Literal["auto"] | Annotated[Count, Field(ge=2)],
        spelling(),
        Key(
            "experiment",
            "`auto` or a number of tokens above 1",
            "The most tokens that a row may have. `auto` fits the longest row, up to the model's "
            "limit.",
        ),
    ] = "auto"
    long_rows: Annotated[
        Literal["auto", "cut", "split"],
        spelling(),
        _choice(
            "experiment",
            "What happens to plain text that is longer than `max_length`. `auto` splits a "
            "document into several rows, and truncates other text.",
            *("auto", "cut", "split"),
        ),
    ] = "auto"
    image_size: Annotated[
        Literal["auto"] | Annotated[Count, Field(ge=32, le=8192)],
        spelling(),
        Key(
            "experiment",
            "`auto` or a number of pixels from 32 to 8192",
            "The longest side of an image. A model that limits the area gets that of a square of "
            "this size. `auto` is 512 if no image is larger, and otherwise 1024.",
        ),
    ] = "auto"
    rewards: Annotated[
        Rewards,
        Key(
            "experiment",
            "a list of functions, such as `[$is_right, rewards.py:is_short]`",
            "The reward functions that score GRPO's completions.",
        ),
    ] = ()
    answers: Annotated[
        Literal["auto", "label", "tags", "number", "json", "text"],
        spelling(label=("labels",), number=("numbers",)),
        _choice(
            "experiment",
            "The kind of answer, which decides the metrics and the baseline.",
            *("auto", "label", "tags", "number", "json", "text"),
        ),
    ] = "auto"
    fields: Annotated[
        dict[str, Literal["copied", "choice", "number", "free"]],
        Key(
            "experiment",
            "a map from keys to `copied`, `choice`, `number` or `free`",
            "The kind of each field to extract. You need this key only if a field's kind is "
            "inferred wrongly.",
        ),
    ] = {}
    positive: Annotated[
        Text,
        BeforeValidator(label_as_text),
        Key(
            "experiment",
            "`auto` or a label",
            "The positive label in binary classification, whose F1 is the main metric. `auto` is "
            "the rarer label.",
        ),
    ] = "auto"
    metrics: Annotated[
        Metrics,
        Key(
            "experiment",
            "`auto`, `none`, or a list of names and functions, such as `[macro_f1, $judge]`",
            "The metrics that score the answers. The first is the main metric. With `none`, only "
            "the loss is computed.",
        ),
    ] = "auto"
    keep: Annotated[
        Literal["auto", "best", "last"],
        spelling(),
        _choice(
            "experiment",
            "The weights that the run ends with. `auto` keeps the best ones if there are at least "
            "20 evaluation rows, and otherwise the last.",
            *("auto", "best", "last"),
        ),
    ] = "auto"
    patience: Annotated[
        Count | None,
        Key(
            "experiment",
            _WHOLE,
            "Training stops early after this many evaluations without an improvement.",
        ),
    ] = None
    sweep: Annotated[
        Sweep,
        Key(
            "experiment",
            "`auto`, or a map such as `{learning_rate: [2e-4, 1e-3], lora.r: [8, 32]}`",
            "Settings to compare in short runs. The best of them is then trained in full. `auto` "
            "compares six learning rates.",
        ),
    ] = None
    callbacks: Annotated[
        Callbacks,
        Key(
            "experiment",
            "a list of `TrainerCallback`s, such as `[$logger, hooks.py:Logger]`",
            "Callbacks for the trainer. They are pickled, and run in the training process.",
        ),
    ] = ()
    quantization: Annotated[
        Literal["auto", "4bit", "8bit", "none"],
        spelling(none=OFF_WORDS, **{"4bit": ("4-bit", "4", "nf4"), "8bit": ("8-bit", "8", "int8")}),
        _choice(
            "experiment",
            "How the frozen weights are stored. `auto` is 4-bit NF4 with LoRA, and `none` in full "
            "fine-tuning.",
            *("auto", "4bit", "8bit", "none"),
        ),
    ] = "auto"
    lora: Annotated[
        Lora | Literal["none"],
        spelling(none=OFF_WORDS),
        Key(
            "experiment",
            "a map such as `{r: 16, alpha: 32}`, or `none`",
            "The settings of the LoRA adapters. With `none`, every weight is trained.",
        ),
    ] = Lora()
    epochs: Annotated[
        Literal["auto"] | Positive,
        spelling(),
        Key(
            "experiment",
            "`auto` or a number above 0",
            "The number of passes over the data. `auto` is usually 3. A very small table gets "
            "more, and a very large table fewer.",
        ),
    ] = "auto"
    max_steps: Annotated[
        Count | None,
        Key(
            "experiment",
            _WHOLE,
            "The number of optimizer steps. This key takes the place of `epochs`.",
        ),
    ] = None
    learning_rate: Annotated[
        Literal["auto"] | Positive,
        spelling(),
        Key(
            "experiment",
            "`auto` or a number above 0, such as `2e-4`",
            "The peak learning rate, which then falls linearly to 0. `auto` depends on the "
            "method, the model's hidden size and the number of steps.",
        ),
    ] = "auto"
    batch_size: Annotated[
        Literal["auto"] | Count,
        spelling(),
        Key(
            "experiment",
            "`auto` or a whole number above 0",
            "The rows in one optimizer step, summed over all devices and micro-batches. GRPO "
            "counts completions. `auto` is 8 for a decoder, and 16 or 32 for an encoder.",
        ),
    ] = "auto"
    seed: Annotated[
        Index,
        Key(
            "experiment",
            "a whole number from 0",
            "The random seed for the evaluation split, the order of the rows, the adapters' "
            "initial weights and dropout.",
        ),
    ] = 42
    precision: Annotated[
        Literal["auto", "bf16", "fp16", "fp32"],
        spelling(bf16=("bfloat16",), fp16=("float16",), fp32=("float32",)),
        _choice(
            "experiment",
            "The precision of training. `auto` is bf16 on a device that supports it, fp16 on an "
            "older CUDA GPU unless the model overflows it, and otherwise fp32.",
            *("auto", "bf16", "fp16", "fp32"),
        ),
    ] = "auto"
    checkpointing: Annotated[
        Literal["auto", "on", "off", "offload"] | tuple[Index, ...] | CheckpointedLayers,
        spelling(on=ON_WORDS, off=(*OFF_WORDS, "none")),
        Key(
            "execution",
            "`auto`, `on`, `off`, `offload`, a list of layers such as `[0, 2]`, or "
            "`{layers: [0, 2], offload: true}`",
            "The layers that use gradient checkpointing. `auto` takes as few as memory allows. "
            "`offload` also keeps their inputs in CPU memory.",
            ("auto", "on", "off", "offload"),
        ),
    ] = "auto"
    memory_limit: Annotated[
        SizeOrAuto,
        Key(
            "execution",
            "`auto` or a size such as `14GiB`",
            "The most memory that tensors may take on the device. `auto` is all that is free.",
        ),
    ] = "auto"
    fast_path: Annotated[
        Literal["auto", "off"],
        spelling(auto=ON_WORDS, off=(*OFF_WORDS, "none")),
        _choice(
            "execution",
            "`auto` uses the optimizations that leave the gradients unchanged. `off` trains with "
            "stock TRL.",
            *("auto", "off"),
        ),
    ] = "auto"
    devices: Annotated[
        Literal["all"] | Annotated[Count, Field(le=1024)],
        spelling(),
        Key(
            "execution",
            "`all` or a number",
            "The number of GPUs that share each step. Without a GPU, it is the number of CPU "
            "processes.",
        ),
    ] = 1
    strategy: Annotated[
        Strategy,
        spelling(),
        _choice(
            "execution",
            "With `ddp`, each device holds the whole model. The other strategies shard the model "
            "across the devices.",
            *("ddp", "fsdp", "zero2", "zero3"),
        ),
    ] = "ddp"
    launcher: Annotated[
        Literal["local", "spark", "spark-driver", "spark-executors"],
        spelling(),
        _choice(
            "execution",
            "The program that starts the training processes. `spark` uses the driver if it has "
            "enough GPUs, and otherwise the executors.",
            *("local", "spark", "spark-driver", "spark-executors"),
        ),
    ] = "local"
    output: Annotated[
        Place | None,
        Key(
            "execution",
            "a folder",
            "The folder that holds the runs, each in `NAME/ID`. The default depends on the host.",
        ),
    ] = None
    save_every: Annotated[
        Duration | Count,
        spelling(),
        Key(
            "execution",
            "a time such as `5min`, or a number of steps",
            "How often a checkpoint is saved.",
        ),
    ] = "5min"
    tracking: Annotated[
        Literal["auto", "none", _Tracker] | tuple[_Tracker, ...],
        spelling(none=OFF_WORDS, mlflow=ON_WORDS),
        _choice(
            "execution",
            "The experiment tracker, or a list of trackers. `auto` is MLflow on Databricks or "
            "where a tracking URI is set, and otherwise none.",
            *("auto", "mlflow", "tensorboard", "wandb", "none"),
        ),
    ] = "auto"
    hub_endpoint: Annotated[
        Address | None,
        Key(
            "execution",
            "an address",
            "A mirror of the Hub to download from. Your token is never sent to it.",
        ),
    ] = None
    trust_remote_code: Annotated[
        bool,
        Key(
            "execution",
            "`true` or `false`",
            "Whether the Python code that comes with a model may run.",
        ),
    ] = False
    ignore: Annotated[
        Names,
        Key(
            "execution",
            "a list of finding ids",
            "The ids of findings that should not stop the run.",
        ),
    ] = ()
    trainer: Annotated[
        dict[str, JsonValue],
        BeforeValidator(lambda value: {} if value is None else value),
        AfterValidator(without_secrets),
        Key(
            "experiment",
            "a map of plain values, such as `{warmup_steps: 10}`",
            "Further fields of TRL's config for the method. They are checked against the "
            "installed TRL.",
        ),
    ] = {}
