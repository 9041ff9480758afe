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
        bool, Key("experiment", _SWITCH, "Also adapt the routed experts of a mixture.")
    ] = False
    vision: Annotated[
        bool, Key("experiment", _SWITCH, "Also adapt the vision tower, where rows hold images.")
    ] = False
    use_rslora: Annotated[
        bool, Key("experiment", _SWITCH, "Scale adapters by alpha over the square root of r.")
    ] = False
    use_dora: Annotated[
        bool, Key("experiment", _SWITCH, "DoRA: also train the length of each row of a weight.")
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
        Key("execution", "`all` or a list of layers", "Those that are checkpointed."),
    ] = "all"
    offload: Annotated[
        bool, Key("execution", "`true` or `false`", "Keep their inputs in host memory.")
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
            "The language model or the encoder to tune, or a run whose adapter is tuned further. "
            "`auto` finds the best model for the table, and a list the best of those.",
        ),
    ] = AUTO
    budget: Annotated[
        Budget,
        Key(
            "experiment",
            "`auto` or a time such as `10min`",
            "What `model: auto` or a list may spend. `auto` is 4 to 30 minutes by the rows on a "
            "CPU, 30 on a GPU, and no limit for a list.",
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
            "The evaluation set. `auto` is a tenth to a fifth of `data`, by its labels and the "
            "cost of predicting, and none below 100 prompts.",
        ),
    ] = "auto"
    columns: Annotated[
        Columns | None,
        Key(
            "experiment",
            "a map such as `{prompt: text, completion: category}`",
            "Which column plays which role, where the shape is not recognised. `prompt` and "
            "`completion` also take a list.",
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
            "What answers the rows that have no answer.",
        ),
    ] = None
    corrections: Annotated[
        Corrections,
        Key(
            "experiment",
            "a source as in `data`, such as the file that `review` writes",
            "Its answers replace those of the rows with the same prompt.",
        ),
    ] = ()
    system: Annotated[
        Text | None,
        Key(
            "experiment",
            "text",
            "A system prompt for rows that have none, for `generate`, and for a teacher.",
        ),
    ] = None
    chat_template: Annotated[
        Place,
        AfterValidator(_names_a_template),
        Key(
            "experiment",
            "`auto`, `chatml`, a model's Hub id or folder, or a `.jinja` file",
            "How conversations are written. `auto` is the model's own. `chatml` carries tools "
            "and reasoning.",
        ),
    ] = "auto"
    special_tokens: Annotated[
        Names,
        AfterValidator(_each_once),
        Key(
            "experiment",
            'a list of tokens, such as `["<answer>", "</answer>"]`',
            "Tokens to add. Their embeddings are trained, also under LoRA.",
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
            "Which tokens carry loss. `auto` is the answers, and all of a plain text.",
            *("auto", "answers", "last_answer", "everything"),
        ),
    ] = "auto"
    max_length: Annotated[
        Literal["auto"] | Annotated[Count, Field(ge=2)],
        spelling(),
        Key(
            "experiment",
            "`auto` or a number of tokens above 1",
            "The longest sequence. `auto` is the longest row, within the model's limit.",
        ),
    ] = "auto"
    long_rows: Annotated[
        Literal["auto", "cut", "split"],
        spelling(),
        _choice(
            "experiment",
            "What happens to a plain text past `max_length`. `auto` splits documents, and cuts "
            "the rest.",
            *("auto", "cut", "split"),
        ),
    ] = "auto"
    image_size: Annotated[
        Literal["auto"] | Annotated[Count, Field(ge=32, le=8192)],
        spelling(),
        Key(
            "experiment",
            "`auto` or a number of pixels from 32 to 8192",
            "An image's longest side, or its square's area where the model counts pixels. `auto` "
            "is 512 if all fit that, and else 1024.",
        ),
    ] = "auto"
    rewards: Annotated[
        Rewards,
        Key(
            "experiment",
            "a list of functions, such as `[$is_right, rewards.py:is_short]`",
            "What scores GRPO's completions.",
        ),
    ] = ()
    answers: Annotated[
        Literal["auto", "label", "tags", "number", "json", "text"],
        spelling(label=("labels",), number=("numbers",)),
        _choice(
            "experiment",
            "What kind of thing the answers are, which chooses the metrics and the baseline.",
            *("auto", "label", "tags", "number", "json", "text"),
        ),
    ] = "auto"
    fields: Annotated[
        dict[str, Literal["copied", "choice", "number", "free"]],
        Key(
            "experiment",
            "a map from keys to `copied`, `choice`, `number` or `free`",
            "What a field of the answers is, where the training rows tell it wrongly.",
        ),
    ] = {}
    positive: Annotated[
        Text,
        BeforeValidator(label_as_text),
        Key(
            "experiment",
            "`auto` or a label",
            "Of two labels, the one that matters, whose F1 is then the main metric. `auto` is "
            "the rarer.",
        ),
    ] = "auto"
    metrics: Annotated[
        Metrics,
        Key(
            "experiment",
            "`auto`, `none`, or a list of names and functions, such as `[macro_f1, $judge]`",
            "What scores the answers, the main one first. With `none`, only the loss is taken.",
        ),
    ] = "auto"
    keep: Annotated[
        Literal["auto", "best", "last"],
        spelling(),
        _choice(
            "experiment",
            "The weights that the run ends with. `auto` is the best, given 20 evaluation rows.",
            *("auto", "best", "last"),
        ),
    ] = "auto"
    patience: Annotated[
        Count | None,
        Key("experiment", _WHOLE, "Stop after this many evaluations without a new best."),
    ] = None
    sweep: Annotated[
        Sweep,
        Key(
            "experiment",
            "`auto`, or a map such as `{learning_rate: [2e-4, 1e-3], lora.r: [8, 32]}`",
            "Try candidates briefly, and train the best. `auto` tries six learning rates.",
        ),
    ] = None
    callbacks: Annotated[
        Callbacks,
        Key(
            "experiment",
            "a list of `TrainerCallback`s, such as `[$logger, hooks.py:Logger]`",
            "They are copied to the worker, and called there.",
        ),
    ] = ()
    quantization: Annotated[
        Literal["auto", "4bit", "8bit", "none"],
        spelling(none=OFF_WORDS, **{"4bit": ("4-bit", "4", "nf4"), "8bit": ("8-bit", "8", "int8")}),
        _choice(
            "experiment",
            "How frozen weights are stored. `auto` is NF4, and none in full fine-tuning.",
            *("auto", "4bit", "8bit", "none"),
        ),
    ] = "auto"
    lora: Annotated[
        Lora | Literal["none"],
        spelling(none=OFF_WORDS),
        Key(
            "experiment",
            "a map such as `{r: 16, alpha: 32}`, or `none`",
            "The adapters. With `none`, every weight is trained.",
        ),
    ] = Lora()
    epochs: Annotated[
        Literal["auto"] | Positive,
        spelling(),
        Key(
            "experiment",
            "`auto` or a number above 0",
            "Passes over the data. `auto` is 3, more of very few rows, and fewer of very many.",
        ),
    ] = "auto"
    max_steps: Annotated[
        Count | None, Key("experiment", _WHOLE, "A number of steps, in place of `epochs`.")
    ] = None
    learning_rate: Annotated[
        Literal["auto"] | Positive,
        spelling(),
        Key(
            "experiment",
            "`auto` or a number above 0, such as `2e-4`",
            "The peak rate, which then falls linearly to 0. `auto` goes by the method, the "
            "model's width and the steps.",
        ),
    ] = "auto"
    batch_size: Annotated[
        Literal["auto"] | Count,
        spelling(),
        Key(
            "experiment",
            "`auto` or a whole number above 0",
            "Rows per optimizer step, over all devices and micro-batches. In GRPO, completions. "
            "`auto` is 8, and for an encoder 16 or 32.",
        ),
    ] = "auto"
    seed: Annotated[
        Index,
        Key(
            "experiment",
            "a whole number from 0",
            "Fixes the evaluation set, the order, the adapters' start and dropout.",
        ),
    ] = 42
    precision: Annotated[
        Literal["auto", "bf16", "fp16", "fp32"],
        spelling(bf16=("bfloat16",), fp16=("float16",), fp32=("float32",)),
        _choice(
            "experiment",
            "`auto` is bf16 where it is native, else fp16 on CUDA unless it overflows, else fp32.",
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
            "Gradient checkpointing, by layer. `auto` takes the fewest that fit. `offload` also "
            "keeps their inputs in host memory.",
            ("auto", "on", "off", "offload"),
        ),
    ] = "auto"
    memory_limit: Annotated[
        SizeOrAuto,
        Key(
            "execution",
            "`auto` or a size such as `14GiB`",
            "The most that tensors may take on the device. `auto` is what is free.",
        ),
    ] = "auto"
    fast_path: Annotated[
        Literal["auto", "off"],
        spelling(auto=ON_WORDS, off=(*OFF_WORDS, "none")),
        _choice(
            "execution",
            "`auto` saves time and memory where the gradients stay the same. `off` is stock TRL.",
            *("auto", "off"),
        ),
    ] = "auto"
    devices: Annotated[
        Literal["all"] | Annotated[Count, Field(le=1024)],
        spelling(),
        Key(
            "execution",
            "`all` or a number",
            "How many GPUs share each step. Without a GPU, how many processes.",
        ),
    ] = 1
    strategy: Annotated[
        Strategy,
        spelling(),
        _choice(
            "execution",
            "With `ddp` each device holds the whole model. The others shard it.",
            *("ddp", "fsdp", "zero2", "zero3"),
        ),
    ] = "ddp"
    launcher: Annotated[
        Literal["local", "spark", "spark-driver", "spark-executors"],
        spelling(),
        _choice(
            "execution",
            "What starts the processes. `spark` takes the driver if it has the GPUs.",
            *("local", "spark", "spark-driver", "spark-executors"),
        ),
    ] = "local"
    output: Annotated[
        Place | None,
        Key(
            "execution", "a folder", "Keeps runs, as `output/NAME/ID`. The default suits the host."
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
            "One, or a list. `auto` is MLflow on Databricks, or where a tracking URI is set.",
            *("auto", "mlflow", "tensorboard", "wandb", "none"),
        ),
    ] = "auto"
    hub_endpoint: Annotated[
        Address | None,
        Key("execution", "an address", "A mirror to download from. It gets no token."),
    ] = None
    trust_remote_code: Annotated[
        bool, Key("execution", "`true` or `false`", "Run the Python code that comes with a model.")
    ] = False
    ignore: Annotated[
        Names, Key("execution", "a list of finding ids", "Findings to let pass.")
    ] = ()
    trainer: Annotated[
        dict[str, JsonValue],
        BeforeValidator(lambda value: {} if value is None else value),
        AfterValidator(without_secrets),
        Key(
            "experiment",
            "a map of plain values, such as `{warmup_steps: 10}`",
            "Other fields of TRL's config for the method, checked against the installed one.",
        ),
    ] = {}
