"""The settings that several commands share. Importing them does not import torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from stoker.options import Layer, Settings, argument, flag_of, option
from stoker.runtime.errors import InputError, naming
from stoker.runtime.run_folder import CONFIG, RunFolder

_OF_LAUNCH = {"may_change": True, "inherited": False}
_RECORDED = {"may_change": True, "flag": False}
"""What a run finds out by itself. It is in config.json, so that giving that to `--config` replays the run."""
_COUNT = {"at_least": 1, "at_most": 1e9}
_FACTOR = {"at_least": 0, "at_most": 1e30}
"""More overflows fp32 inside the optimizer."""
_LENGTH = ("max_steps", "num_epochs", "time_budget", "decay_steps")


def training_data(help: str) -> Any:
    """Declare a task's DATA, with a `help` that says what it takes."""
    return option((), help, positional="DATA", required=True, may_change=True, is_path=True)


class BatchPlan(NamedTuple):
    """The examples of one update on all ranks together, and how each rank splits its share."""

    examples_per_update: int
    micro_batch_size: int
    accumulation: int


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    """Where to compute."""

    heading = "Devices and speed"

    device: str = option("auto", "auto, cpu, cuda, cuda:N or mps.", metavar="NAME", **_OF_LAUNCH)
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = option(
        "auto",
        "auto takes the device's fastest. bf16 and fp16 train in mixed precision, and int8 multiplies by frozen "
        "weights in 8 bits.",
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """Naming a saved model."""

    model: str = argument("", "MODEL", "A run folder (its best model), checkpoint, model folder or Hugging Face name.")


@dataclass(frozen=True, kw_only=True)
class ModelUseSettings(ModelSettings, DeviceSettings):
    """Running a saved model."""

    heading = "Devices and speed"

    load_in_4bit: bool = option(False, "For a language model: keep the weights in 4 bits (needs bitsandbytes).")


@dataclass(frozen=True, kw_only=True)
class FileSettings(Settings):
    """Choosing files and rows. A change in what they choose shows in the data's fingerprint."""

    heading = "Data"

    include: tuple[str, ...] = option(
        (), "Of a folder or archive, read only what matches these globs.", metavar="GLOB", may_change=True
    )
    exclude: tuple[str, ...] = option(
        (), "Of a folder or archive, leave out what matches these globs.", metavar="GLOB", may_change=True
    )
    skip_bad_rows: bool = option(False, "Leave out and count rows that can't be read.", may_change=True)
    encoding: str | None = option(
        None, "Encoding of files that are not UTF-8 or UTF-16, such as gbk or cp1252.", metavar="NAME", may_change=True
    )


@dataclass(frozen=True, kw_only=True)
class ValidationSettings(FileSettings):
    """Where the validation data comes from."""

    heading = "Data"

    val_file: tuple[str, ...] = option(
        (), "Validation data; held out of the training data if unset.", metavar="DATA", may_change=True, is_path=True
    )
    val_fraction: float | None = option(
        None, "Share to hold out for validation; picked for the data if unset, 0 for none.", at_least=0, at_most=0.9
    )


@dataclass(frozen=True, kw_only=True)
class DataSettings(ValidationSettings):
    """The files that a task trains on."""

    heading = "Data"

    train_file: tuple[str, ...] = training_data("The training data.")


@dataclass(frozen=True, kw_only=True)
class TextFileSettings(FileSettings):
    """Reading text."""

    heading = "Data"

    text_field: str | None = option(
        None, "The column that holds the text, or several as title,body; found by name if unset."
    )


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(TextFileSettings, ModelUseSettings):
    """Score a model on data of the kind that it was trained on, or a language model on multiple-choice questions."""

    example = "runs/tickets test.csv"
    main_flags = ("json", "predictions", "batch_size")

    data: tuple[str, ...] = argument((), "DATA", "Data in any form that the model's training command reads.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "fp32", "Number format; auto takes the fastest, which can move a loss by a few tenths of a percent."
    )
    batch_size: int | None = option(None, "Examples per batch.", aliases=("eval_batch_size",), at_least=1)
    json: bool = option(False, "Print the scores as JSON.")
    predictions: str | None = option(
        None, "Write each row with its prediction and scores to this CSV or JSONL file.", metavar="FILE"
    )


@dataclass(frozen=True, kw_only=True)
class PredictionSettings(ModelUseSettings):
    """Print answers as CSV: a table's rows with a column `prediction`, or for images path,label,probability."""

    example = "runs/tickets new.csv > sorted.csv"
    main_flags: ClassVar[tuple[str, ...]] = ("batch_size",)

    inputs: tuple[str, ...] = argument((), "INPUT", "A table of rows or of images; or images, folders and archives.")
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = option(
        "fp32", "Number format; auto takes the fastest. If unset, language models take auto, as in generate."
    )
    batch_size: int = option(32, "Rows or images that go through the model at once.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class ExportSettings(ModelSettings):
    """Write a model as a folder for transformers, as GGUF for llama.cpp and Ollama, or as ONNX. Adapters are merged."""

    example = "runs/support support.gguf --quantize q8_0"

    folder: str = argument(
        "", "TARGET", "A new or empty folder, a new FILE.gguf, or for a classifier or an encoder FILE.onnx."
    )
    dtype: Literal["fp32", "bf16", "fp16"] | None = option(
        None, "Number format of the weights. If unset, the model's own; fp32 for a merged adapter or GGUF under 1 GB."
    )
    quantize: Literal["q8_0"] | None = option(None, "For GGUF: 8 bits a weight, about a quarter of the size in fp32.")


@dataclass(frozen=True, kw_only=True)
class LengthSettings(Settings):
    """How many updates a run makes, and from how many examples each."""

    heading = "Epochs and batch size"

    num_epochs: int = option(1, "How many epochs to train for.", aliases=("epochs",), at_least=1)
    max_steps: int = option(-1, "How many updates to make; wins over epochs. -1 means unset.", at_least=-1)
    patience: int | None = option(
        None, "Early stopping: end after this many evaluations without improvement.", at_least=1
    )
    batch_size: int = option(8, "Examples in one forward pass, on each device.", **_COUNT, may_change=True)
    gradient_accumulation: int = option(
        1, "Gradient accumulation: batches for each update.", aliases=("accum_iter",), **_COUNT, may_change=True
    )
    global_batch_size: int | None = option(
        None, "Examples per update on all devices together; sets the gradient accumulation.", **_COUNT
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    """How an update changes the weights."""

    heading = "Optimizer and learning rate"

    optimizer: Literal["adamw", "muon", "sgd"] = option("adamw", "muon is Muon on hidden matrices, AdamW on the rest.")
    learning_rate: float = option(5e-4, "Peak learning rate.", aliases=("lr",), **_FACTOR)
    min_lr: float = option(0.0, "The learning rate that the schedule ends on.", at_least=0)
    warmup_steps: int | None = option(None, "Updates of learning rate warm-up; 5% of the run if unset.", at_least=0)
    scheduler: str = option(
        "warmupcosine",
        "The learning rate schedule: constantlr, warmupconstant, warmuplinear, warmupcosine, "
        "warmupcosinewithhardrestarts or warmupstabledecay.",
        metavar="NAME",
    )
    decay_steps: int | None = option(
        None, "Length of warmupstabledecay's decay. A fork that is given no other length ends after it.", at_least=1
    )
    weight_decay: float = option(0.01, "Weight decay, which biases and norms do not get.", **_FACTOR)
    betas: tuple[float, float] = option((0.9, 0.95), "AdamW's two decay rates.", at_least=0, at_most=0.999999)
    momentum: float | None = option(
        None, "Muon's or SGD's momentum; the first of --betas if unset.", at_least=0, at_most=0.999999
    )
    eps: float = option(1e-8, "AdamW's epsilon.", **_FACTOR)
    max_grad_norm: float = option(
        1.0, "Gradient clipping: the largest norm of an update's gradient; 0 is off.", at_least=0
    )
    dropout: float | None = option(None, "Dropout rate; the model's own if unset.", at_least=0, at_most=0.99)


@dataclass(frozen=True, kw_only=True)
class BudgetSettings(Settings):
    """What a run may cost."""

    heading = "Time and memory"

    time_budget: str | None = option(
        None, "Finish within this time, such as 5m, with the best model that it allows.", is_duration=True
    )
    time_limit: str | None = option(
        None, "Save and exit within this time, such as 2h. The same command continues.", is_duration=True, **_OF_LAUNCH
    )
    max_memory_gb: float | None = option(
        None,
        "Split batches so that each process or GPU stays under this; what is free if unset.",
        at_least=0.001,
        at_most=1e6,
        may_change=True,
    )
    activation_checkpointing: bool = option(
        False, "Gradient checkpointing: recompute activations to save memory.", may_change=True
    )
    dry_run: bool = option(False, "Show what the run would do and cost, and write nothing.", **_OF_LAUNCH)
    plan_changes: tuple[str, ...] = option((), "Under a budget: each STEP:TOTAL_STEPS:EVAL_STEPS.", **_RECORDED)
    micro_batch_size: int | None = option(None, "What fits in memory, if less than the batch.", **_COUNT, **_RECORDED)
    device_tflops: float | None = option(None, "The accelerator's class of speed.", at_least=0.001, **_RECORDED)
    device_memory_gb: float | None = option(None, "Its class of memory.", at_least=0.001, **_RECORDED)


@dataclass(frozen=True, kw_only=True)
class LogSettings(Settings):
    """What a run measures and records."""

    heading = "Evaluation and logs"

    eval_steps: int | None = option(None, "Updates between evaluations; 0 for only the last.", at_least=0)
    eval_batch_size: int | None = option(None, "Examples per evaluation batch.", at_least=1, may_change=True)
    logging_steps: int = option(10, "Updates between logged rows; fewer in a short run.", at_least=1, may_change=True)
    log_to: tuple[Literal["tensorboard", "csv", "wandb", "mlflow"], ...] = option(
        ("tensorboard",), "Logs to write besides metrics.jsonl.", may_change=True
    )
    monitors: tuple[str, ...] = option(
        (),
        "More to log: step-time, tgs, memory, cpu-memory, loss, lr, eval, network-io, disk-io or all.",
        metavar="NAME",
        may_change=True,
    )
    gradient_stats_steps: int = option(
        0, "Updates between logs of each block's gradient norm; 0 is off.", at_least=0, may_change=True
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """Keeping a run, repeating it and repairing it."""

    heading = "Checkpoints and resuming"

    output_dir: str = option(
        "",
        "The run folder, for models, checkpoints and logs. The same command again resumes the run.",
        metavar="FOLDER",
        required=True,
        **_OF_LAUNCH,
    )
    save_steps: int = option(0, "Updates between checkpoints; 0 is off.", at_least=0, may_change=True)
    save_minutes: float = option(
        10.0,
        "The most minutes between checkpoints; 0 is off. They come sooner where that costs under 2% of the time.",
        at_least=0,
        may_change=True,
    )
    save_each_epoch: bool = option(False, "After each epoch, save a checkpoint and model_epochN/.", may_change=True)
    keep_checkpoints: int = option(
        3, "How many of the newest checkpoints to keep; 0 is all.", at_least=0, may_change=True
    )
    fork: str | None = option(
        None, "Start a new run from this checkpoint or run, with any settings changed.", metavar="RUN", **_OF_LAUNCH
    )
    skip_steps: tuple[str, ...] = option(
        (), "Updates to leave out, each N or A-B. Step numbers and the schedule go on.", metavar="STEPS"
    )
    on_nonfinite: Literal["stop", "skip", "rollback"] = option(
        "stop", "What to do when a loss or gradient is NaN or infinite.", may_change=True
    )
    seed: int = option(
        0, "Seed of the weights, the data order and all other randomness.", at_least=0, at_most=2**32 - 1
    )
    deterministic: bool = option(
        False, "Take only kernels that give the same bits every time; slower on a GPU.", may_change=True
    )


@dataclass(frozen=True, kw_only=True)
class ScalingSettings(Settings):
    """Making use of the machine."""

    heading = "Devices and speed"

    nproc: int = option(1, "Processes to train with on this machine, one for each GPU.", at_least=1, **_OF_LAUNCH)
    backend: Literal["auto", "ddp", "fsdp", "accelerate", "deepspeed"] = option(
        "auto", "How several processes share the model; auto is ddp.", **_OF_LAUNCH
    )
    deepspeed_config: str | None = option(
        None, "DeepSpeed's JSON config; implies --backend deepspeed.", metavar="FILE", **_OF_LAUNCH
    )
    compile: bool | None = option(None, "Use torch.compile; if unset, on GPUs for long runs.", **_OF_LAUNCH)
    num_workers: int = option(0, "Threads that prepare batches ahead of training.", at_least=0, may_change=True)


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(
    LengthSettings, OptimizerSettings, BudgetSettings, LogSettings, RunSettings, ScalingSettings, DeviceSettings
):
    """Training. Presets and automatic choices replace the defaults shown here."""

    evaluation: ClassVar[type[EvaluationSettings]] = EvaluationSettings
    """With the flags that `stoker evaluate` needs for this task's models."""
    prediction: ClassVar[type[PredictionSettings]] = PredictionSettings
    """With those that `stoker predict` needs."""
    checks_its_data: ClassVar[bool] = False
    """Whether the task tells if `workspace.data` came from other inputs, so that a fresh start can be offered it."""
    ways_to_save_memory: ClassVar[tuple[str, ...]] = ()
    """What a user can take instead, where the run does not fit."""
    main_flags: ClassVar[tuple[str, ...]] = (
        "time_budget",
        "num_epochs",
        "learning_rate",
        "batch_size",
        "dry_run",
        "nproc",
    )
    picked: ClassVar[tuple[str, ...]] = (
        *("num_epochs", "max_steps", "batch_size", "gradient_accumulation", "block_size"),
        *("optimizer", "learning_rate", "scheduler", "weight_decay", "betas"),
    )

    @property
    def is_sharded(self) -> bool:
        return self.backend in ("fsdp", "deepspeed") or self.deepspeed_config is not None

    @classmethod
    def data_setting(cls) -> str:
        """The name of the setting that holds the training data."""
        return next(name for name, about in cls.options().items() if about.positional)

    def missing_to_start(self) -> str | None:
        """A run that is resumed or forked has stored the rest."""
        is_stored = bool(self.fork) or RunFolder(Path(self.output_dir).expanduser()).exists()
        return next((name for name in self.missing() if not (is_stored and self.options()[name].inherited)), None)

    @classmethod
    def values_before(cls) -> dict[str, Any]:
        """For each setting, the value in effect in a run that was stored without it."""
        options = cls.options().items()
        return {name: about.default if about.before is ... else about.before for name, about in options}

    def with_stored(self, config: Mapping[str, Any]) -> Self:
        """These settings over a run's config.json, so that no later preset or default can change a run under way."""
        stored = self.values_before() | dict(config)
        options = self.options()
        for name, about in options.items():
            if self.fork and about.names_model and self.is_given(name) and getattr(self, name) != stored[name]:
                raise InputError(f"A fork keeps its parent's model, so {flag_of(name)} cannot change. Leave it out.")
        inherited = {name: stored[name] for name, about in options.items() if about.inherited}
        with naming(CONFIG):
            return self.with_layer(Layer.STORED, self.parse(inherited))

    def overruled(self, layer: Layer, values: Mapping[str, Any]) -> set[str]:
        """Steps win over epochs, and a global batch size over its factors, unless those come from a higher layer."""
        factors = [name for name in ("batch_size", "gradient_accumulation") if self.layer_of(name) > layer]
        if layer is Layer.STORED:
            # The run's own command, given again, keeps its update on any number of ranks.
            factors = [name for name in factors if getattr(self, name) != values[name]]
        if layer is Layer.FILE and factors == ["batch_size"] and "gradient_accumulation" not in values:
            factors = []  # The file asks for a size of update, and the flag only splits it.
        names = {"global_batch_size"} if factors else set()
        if self.layer_of("num_epochs") > layer:
            names.add("max_steps")
        changed = {name for name in values if self.layer_of(name) > layer and getattr(self, name) != values[name]}
        if "batch_size" in changed:
            names.add("micro_batch_size")
        if changed.intersection(_LENGTH):
            names.add("plan_changes")
        elif layer is Layer.FILE and values.get("plan_changes"):
            names.add("time_budget")  # A replay asks no clock.
        return names

    @property
    def is_length_passed(self) -> bool:
        return (self.max_steps != -1 and self.is_passed("max_steps")) or self.is_passed("num_epochs")

    def with_decay(self, parent_step: int | None) -> Self:
        """`--decay-steps` chooses the schedule, and a fork's length, unless those are given beside it."""
        from stoker.optim.schedules import schedule_name

        if not self.decay_steps:
            return self
        layer = self.layer_of("decay_steps")
        settings = self
        if self.layer_of("scheduler") < layer:
            settings = self.with_layer(layer, {"scheduler": "warmupstabledecay"})
        elif schedule_name(self.scheduler) != "warmupstabledecay":
            if self.layer_of("scheduler") > layer:
                return replace(self, decay_steps=None)
            raise InputError(f"--decay-steps is for warmupstabledecay, not for {self.scheduler}. Leave one out.")
        if parent_step is not None and self.is_passed("decay_steps") and not self.is_length_passed:
            settings = settings.with_layer(layer, {"max_steps": parent_step + self.decay_steps})
        return settings

    def check_optimizer(self) -> None:
        if self.min_lr > self.learning_rate:
            raise InputError(f"--min-lr {self.min_lr:g} is above --learning-rate {self.learning_rate:g}. Lower it.")
        if self.momentum is not None and self.optimizer == "adamw" and self.layer_of("momentum") is Layer.FLAG:
            raise InputError("--momentum is for Muon and SGD, and this run uses AdamW. Give --betas instead.")

    def batch_plan(self, ranks: int) -> BatchPlan:
        """A batch that the user gave is for each rank. A picked one is shared, so that ranks change no result."""
        batches = self.gradient_accumulation * (ranks if self.is_given("batch_size") else 1)
        per_update = self.global_batch_size or self.batch_size * batches
        micro_batch = min(self.batch_size, math.ceil(per_update / ranks))
        return BatchPlan(per_update, micro_batch, accumulation=math.ceil(per_update / (micro_batch * ranks)))
