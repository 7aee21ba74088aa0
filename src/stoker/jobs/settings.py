"""The settings that several commands share. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Literal

from stoker.jobs.options import Settings, argument, option


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    """Where to compute."""

    device: str = option("auto", "auto, cpu, cuda, cuda:N or mps.", harmless=True)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "Number format; auto takes the fastest that the device has in hardware."
    )


@dataclass(frozen=True, kw_only=True)
class ModelUseSettings(DeviceSettings):
    """Using a trained model."""

    model: str = argument("", "MODEL", "A run folder (its best model), checkpoint, model folder or Hugging Face name.")


@dataclass(frozen=True, kw_only=True)
class TextFileSettings(Settings):
    """Reading text."""

    encoding: str | None = option(None, "Encoding of files that are not UTF-8 or UTF-16, such as gbk or cp1252.")
    text_field: str | None = option(None, "The field or column that holds the text; found by name if unset.")


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(TextFileSettings):
    """Turning text into tokens."""

    tokenizer: str | None = option(None, "char, bpe, a Hugging Face name or a folder; picked for the data if unset.")
    vocab_size: int | None = option(None, "Size of a trained BPE vocabulary.", at_least=1)
    val_fraction: float | None = option(
        None, "Share held out for validation when no validation data is given; 0 for none.", at_least=0, at_most=0.9
    )


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(DeviceSettings):
    """Training. Presets and automatic choices replace the defaults shown here."""

    output_dir: str = option("", "The run folder. The same command again continues it.", required=True, harmless=True)
    num_epochs: int = option(1, "Passes over the data.", aliases=("epochs",), at_least=1)
    max_steps: int = option(-1, "Number of updates; wins over epochs. -1 means unset.", at_least=-1)
    batch_size: int = option(8, "Examples per device and micro-batch.", at_least=1, harmless=True)
    gradient_accumulation: int = option(
        1, "Micro-batches per update.", aliases=("accum_iter",), at_least=1, harmless=True
    )
    global_batch_size: int | None = option(None, "Examples per update; accumulation is derived.", at_least=1)
    optimizer: Literal["adamw", "muon", "sgd"] = option("adamw", "muon is Muon on hidden matrices, AdamW on the rest.")
    learning_rate: float = option(5e-4, "Peak learning rate.", aliases=("lr",), at_least=0)
    min_lr: float = option(0.0, "The rate that the schedule ends on.", at_least=0)
    warmup_steps: int | None = option(None, "Updates of rising rate; 5% of the run if unset.", at_least=0)
    scheduler: str = option(
        "warmupcosine",
        "constantlr, warmupconstant, warmuplinear, warmupcosine, warmupcosinewithhardrestarts or warmupstabledecay.",
    )
    weight_decay: float = option(0.01, "Decay of matrices; biases and norms have none.", at_least=0)
    betas: tuple[float, float] = option((0.9, 0.95), "AdamW's two decay rates.", at_least=0, at_most=0.999999)
    eps: float = option(1e-8, "AdamW's epsilon.", at_least=0)
    max_grad_norm: float = option(1.0, "Clip each update's gradient to this norm; 0 is off.", at_least=0)
    dropout: float | None = option(None, "Dropout rate; the model's own if unset.", at_least=0, at_most=0.99)
    seed: int = option(
        0, "Seed of the weights, the data order and all other randomness.", at_least=0, at_most=2**32 - 1
    )
    patience: int | None = option(None, "Stop after this many evaluations without improvement.", at_least=1)
    on_nonfinite: Literal["stop", "skip", "rollback"] = option(
        "stop", "What to do when a loss or gradient is NaN or infinite.", harmless=True
    )
    skip_steps: tuple[str, ...] = option(
        (), "Updates to leave out, each N or A-B. Step numbers and the schedule go on."
    )
    fork: str | None = option(None, "Start from this checkpoint or run; settings may differ from its.", harmless=True)

    eval_steps: int | None = option(None, "Updates between evaluations; 0 for only the last.", at_least=0)
    eval_batch_size: int | None = option(None, "Examples per evaluation batch.", at_least=1, harmless=True)
    logging_steps: int = option(10, "Updates between logged rows.", at_least=1, harmless=True)
    log_to: tuple[Literal["tensorboard", "csv", "wandb"], ...] = option(
        ("tensorboard",), "Logs to write besides metrics.jsonl.", harmless=True
    )
    monitors: tuple[str, ...] = option((), "Monitors to run, by name.", harmless=True)
    gradient_stats_steps: int = option(0, "Updates between per-block gradient figures.", at_least=0, harmless=True)
    save_steps: int = option(0, "Updates between checkpoints; 0 is off.", at_least=0, harmless=True)
    save_minutes: float = option(10.0, "Minutes between checkpoints; 0 is off.", at_least=0, harmless=True)
    save_each_epoch: bool = option(False, "After each epoch, save a checkpoint and model_epochN/.", harmless=True)
    keep_checkpoints: int = option(
        3, "How many of the newest checkpoints to keep; 0 is all.", at_least=0, harmless=True
    )
    dry_run: bool = option(False, "Show what the run would do and cost, and write nothing.", harmless=True)

    compile: bool | None = option(None, "Use torch.compile; if unset, on GPUs for long runs.", harmless=True)
    activation_checkpointing: bool = option(False, "Recompute activations to save memory.", harmless=True)
    num_workers: int = option(0, "Threads that prepare batches ahead of training.", at_least=0, harmless=True)
    nproc: int = option(1, "Processes to train with on this machine.", at_least=1, harmless=True)
    backend: Literal["auto", "ddp", "fsdp", "accelerate", "deepspeed"] = option(
        "auto", "The engine for several processes; auto is ddp.", harmless=True
    )
    deepspeed_config: str | None = option(None, "DeepSpeed's JSON config; implies --backend deepspeed.", harmless=True)


@dataclass(frozen=True, kw_only=True)
class TextJobSettings(TokenizerSettings, TrainingSettings):
    """Training a language model."""

    train_file: tuple[str, ...] = option((), "The training data.", positional="DATA", required=True, harmless=True)
    val_file: tuple[str, ...] = option((), "Validation data; split off the training data if unset.", harmless=True)
    preset: str | None = option(None, "A model and recipe by name: nano, tiny, small and more.")
    model_size: Literal["gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"] | None = option(
        None, "A GPT-2 of this size, with the classic recipe."
    )
    from_scratch: bool = option(True, "Start from random weights; --no-from-scratch takes the published ones.")
    pretrained_model: str | None = option(None, "Fine-tune this run, model folder or Hugging Face name.")
    model_config: str | None = option(None, "Build a new model from this config.json.")
    architecture: Literal["gpt2", "modern"] | None = option(None, "The layout of a new model.")
    n_layer: int | None = option(None, "Number of blocks.", at_least=1)
    n_head: int | None = option(None, "Attention heads in each block.", at_least=1)
    n_embd: int | None = option(None, "Width of the model.", at_least=1)
    block_size: int = option(128, "Tokens in one example.", at_least=1)
