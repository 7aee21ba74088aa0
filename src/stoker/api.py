"""One function for each command. A flag such as `--max-steps` is the keyword `max_steps`."""

import inspect
import os
import re
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import torch
from torch import nn

from stoker import registry
from stoker.callbacks.base import Callback
from stoker.config_file import read_config
from stoker.data.in_memory import Data, as_files, rows_of
from stoker.exporting.export import export_model
from stoker.options import Settings, as_arguments
from stoker.reporting.evaluation import evaluate_model, open_with_own_flags
from stoker.reporting.page import write_report
from stoker.runner.launch import launch
from stoker.runner.result import RunResult
from stoker.runner.train import train
from stoker.runtime import clock, console, memory
from stoker.runtime.environment import keeping_environment
from stoker.runtime.errors import InputError, TrainingError
from stoker.runtime.files import PathLike, scratch_folder, without_nan
from stoker.runtime.randomness import forked_random
from stoker.runtime.signals import Interrupted
from stoker.settings import ExportSettings, ModelSettings
from stoker.tasks.text import GenerateSettings

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S", bound=Settings)
Reward = str | Callable[..., Any]

_one_call_at_a_time = threading.RLock()
"""Calls in several threads would share the random generators, and so change each other's results."""


def _with_flags_of(settings: type[Settings]) -> Callable[[F], F]:
    """Show each flag as a keyword to `help` and to notebooks. Editors read the same from api.pyi."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        own = {name: parameter for name, parameter in signature.parameters.items() if name != "flags"}
        types = get_type_hints(settings) | {"reward": Reward | Sequence[Reward]}
        keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        flags = [
            keyword(spelling, default=about.default, annotation=types[name])
            for name, about in settings.options().items()
            if about.flag and not about.positional and name not in (*own, "json")
            for spelling in (name, *about.aliases)
        ]
        flags.append(keyword("config", default=None, annotation=str | None))
        function.__signature__ = signature.replace(parameters=[*own.values(), *flags])  # type: ignore[attr-defined]
        return function

    return decorate


def _flags_of_task(function: F) -> F:
    return _with_flags_of(registry.task_named(function.__name__).settings_class())(function)


@_flags_of_task
def finetune(
    data: Data | None = None, *, val_data: Data | None = None, callbacks: Sequence[Callback] = (), **flags: Any
) -> RunResult:
    """Fine-tune a chat model: SFT on conversations or on prompts with answers, or DPO on chosen and rejected answers.

    With `reward=` it is GRPO on prompts. That is a function, "FILE.py:FUNCTION", a built-in name, or a list of these.
    The same call again continues a run that was stopped.

    Args:
        data: A path, several, a list of dicts, a pandas DataFrame or a `datasets.Dataset`. Not needed to resume.
            With a reward, also a list of prompts.
        val_data: Validation data in any of those forms. Without it, some of `data` is held out.
        callbacks: Your own `stoker.Callback` objects.
        **flags: Those of `stoker finetune`, such as `output_dir` (required), `model`, `max_steps` or `lr`.

    Returns:
        The paths of the models, and their scores before and after.

    Raises:
        InputError: For bad data or settings, before anything is changed.

    Example:
        >>> rows = [{"question": "Do you ship to Spain?", "answer": "Yes, in three days."}, ...]
        >>> result = stoker.finetune(rows, output_dir="runs/support")
        >>> stoker.generate(result.best, ["Do you ship to Italy?"])
    """
    return run_task("finetune", data, val_data, callbacks, flags, text_field="prompt" if flags.get("reward") else None)


@_flags_of_task
def pretrain(
    data: Data | None = None, *, val_data: Data | None = None, callbacks: Sequence[Callback] = (), **flags: Any
) -> RunResult:
    """Train a language model on plain text, from scratch or from `pretrained_model`.

    Args:
        data: Paths of text or of prepared tokens, a list of strings, or rows with a column of text.
        val_data: Validation data in any of those forms. Without it, some of `data` is held out.
        callbacks: Your own `stoker.Callback` objects.
        **flags: Those of `stoker pretrain`, such as `output_dir` (required), `time_budget` or `preset`.

    Returns:
        The paths of the models, and their scores.

    Example:
        >>> result = stoker.pretrain("book.txt", output_dir="runs/book", time_budget="5m")
        >>> result.scores["bits_per_byte"]
    """
    return run_task("pretrain", data, val_data, callbacks, flags, text_field=flags.get("text_field") or "text")


@_flags_of_task
def keywords(
    data: Data | None = None, *, val_data: Data | None = None, callbacks: Sequence[Callback] = (), **flags: Any
) -> RunResult:
    """Train a model that writes a passage from keywords.

    Args:
        data: Paths, or rows with "keywords" and "text". Passages that come without keywords get them extracted.
        val_data: Validation data in any of those forms. Without it, some of `data` is held out.
        callbacks: Your own `stoker.Callback` objects.
        **flags: Those of `stoker keywords`, such as `output_dir` (required) or `pretrained_model`.

    Returns:
        The paths of the models, and their scores.

    Example:
        >>> result = stoker.keywords("rows.jsonl", output_dir="runs/writer")
        >>> stoker.generate(result.best, keywords=["dog", "park"], require_keywords=True)
    """
    return run_task("keywords", data, val_data, callbacks, flags, text_field=flags.get("text_field") or "text")


@_flags_of_task
def classify(
    data: Data | None = None, *, val_data: Data | None = None, callbacks: Sequence[Callback] = (), **flags: Any
) -> RunResult:
    """Train a classifier of texts or of images.

    Args:
        data: A table or rows with a label and a text or image (a path or from PIL), or a folder or archive of images.
        val_data: Validation data in any of those forms. Without it, some of `data` is held out.
        callbacks: Your own `stoker.Callback` objects.
        **flags: Those of `stoker classify`, such as `output_dir` (required), `model` or `freeze_backbone`.

    Returns:
        The paths of the models, and their scores.

    Example:
        >>> result = stoker.classify("photos", output_dir="runs/photos")
        >>> stoker.predict(result.best, ["new/cat.jpg"])
    """
    return run_task("classify", data, val_data, callbacks, flags)


@_flags_of_task
def embed(
    data: Data | None = None, *, val_data: Data | None = None, callbacks: Sequence[Callback] = (), **flags: Any
) -> RunResult:
    """Tune an embedding model for search. If that does not help, `best` is the model that it began with.

    Args:
        data: Paths, or rows with a query, the document that answers it, and perhaps negatives.
        val_data: Validation data in any of those forms. Without it, some of `data` is held out.
        callbacks: Your own `stoker.Callback` objects.
        **flags: Those of `stoker embed`, such as `output_dir` (required), `model` or `query_field`.

    Returns:
        The paths of the models, and their scores before and after.

    Example:
        >>> result = stoker.embed("faq.csv", output_dir="runs/search")
        >>> result.scores_before["ndcg@10"], result.scores["ndcg@10"]
        >>> stoker.predict(result.best, ["Refunds take three days."])[0]["prediction"]
    """
    return run_task("embed", data, val_data, callbacks, flags)


def run_task(
    name: str,
    data: Data | None,
    val_data: Data | None,
    callbacks: Sequence[Callback],
    flags: Mapping[str, Any],
    text_field: str | None = None,
) -> RunResult:
    """What every training function does: keywords become settings, and `train` runs the task."""
    package = registry.task_named(name)
    settings_class = package.settings_class()
    with _in_callers_process(runs_callers_code=bool(callbacks)) as scratch:
        values = dict(flags)
        if data is not None:
            values[settings_class.data_setting()] = as_files(data, scratch / "data", text_field)
        if val_data is not None:
            values["val_file"] = as_files(val_data, scratch / "val_data", text_field)
        settings = _settings(settings_class, values)
        callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
        if settings.nproc > 1 and "RANK" not in os.environ:
            return _train_in_new_processes(name, settings, callbacks)
        try:
            return train(package, settings, callbacks)
        except Interrupted as stop:
            received = int(stop.code or 0) - 128
    # The run is saved. The signal now does what it would have done, so Ctrl-C raises KeyboardInterrupt.
    signal.raise_signal(received)
    return RunResult.read(settings.output_dir)


@_with_flags_of(registry.evaluate_settings())
def evaluate(model: PathLike, data: Data, **flags: Any) -> dict[str, Any]:
    """Score a model on the kind of data that it was trained on, or a language model on multiple-choice questions.

    Args:
        model: A run folder (its best model), a checkpoint, a model folder or a Hugging Face name.
        data: A path, several, a list of dicts or of strings, a pandas DataFrame or a `datasets.Dataset`.
        **flags: Those of `stoker evaluate`, such as `max_scored` or `batch_size`.

    Returns:
        The scores by name, as `stoker evaluate --json` prints them.

    Example:
        >>> stoker.evaluate("runs/support", "test.csv")["exact_match"]
    """
    with _in_callers_process() as scratch:
        files = as_files(data, scratch / "data", flags.get("text_field") or "text")
        settings = _settings(registry.evaluate_settings(), {**flags, "model": model, "data": files})
        return without_nan(evaluate_model(settings).scores)


@_with_flags_of(registry.predict_settings())
def predict(model: PathLike, data: Data, **flags: Any) -> list[dict[str, Any]]:
    """Run a model on each row of a table, or on each image.

    Args:
        model: A run folder (its best model), a checkpoint, a model folder or a Hugging Face name.
        data: For a language model, rows in any form that `finetune` takes, without answers. For a classifier or
            an embedding model, texts or images, their paths, or rows that hold them.
        **flags: Those of `stoker predict`, such as `max_new_tokens` or `prompt_field`. With `corpus=`, a table or
            texts in any form of `data`, an embedding model gives each row's nearest document and its "similarity".

    Returns:
        The rows in their order, each with all of its columns and "prediction". For images, "path", "label" and
        "probability". With `output=`, they go to that Parquet file instead, and the list is empty.

    Example:
        >>> pandas.DataFrame(stoker.predict("runs/support", new_tickets))
    """
    corpus = flags.get("corpus")
    roles = ("prompt", "text", "query", "document") if corpus is None else ("query",)
    text_field = next(filter(None, (flags.get(f"{role}_field") for role in roles)), "prompt")
    with _in_callers_process() as scratch:
        data = list(data) if isinstance(data, Iterator) else data
        if isinstance(data, list) and not data:
            return []
        files = as_files(data, scratch / "data", text_field)
        if corpus is not None:
            flags["corpus"] = as_files(corpus, scratch / "corpus", flags.get("document_field") or "text")
        settings = _settings(registry.predict_settings(), {**flags, "model": model, "inputs": files})
        if settings.output:
            from stoker.exporting.parquet import write_parquet

            write_parquet(open_with_own_flags(settings).predict(), settings.output)
            return []
        answers = list(open_with_own_flags(settings).predict())
    if (rows := rows_of(data, text_field)) is None:
        return answers
    if corpus is not None:  # Each has `top_k` hits.
        rows = [row for row in rows for _ in range(len(answers) // len(rows))]
    # The caller's own cells come back as they were, such as dates.
    return [answer | row for answer, row in zip(answers, rows, strict=True)]


@_with_flags_of(GenerateSettings)
def generate(model: PathLike, prompts: str | Sequence[Any] | None = None, **flags: Any) -> list[str]:
    """Generate text with a language model. A model that `finetune` made takes each prompt as a user's turn.

    Args:
        model: A run folder (its best model), a checkpoint, a model folder or a Hugging Face name.
        prompts: One string or several. Or conversations, each a list of turns; or rows, as `predict` takes them.
        **flags: Those of `stoker generate`, such as `max_new_tokens`, `temperature`, `system` or `keywords`.

    Returns:
        The new text for each prompt, in order; `num_samples` texts for each if that is given.

    Example:
        >>> stoker.generate("runs/book", ["Once upon a time"], max_new_tokens=60, seed=1)
    """
    with _in_callers_process() as scratch:
        values = {**flags, "model": model}
        texts = None
        items = _listed_prompts(prompts)
        if items == []:
            return []
        if items and all(isinstance(item, str) for item in items):
            texts = items
        elif items:
            rows = [{"messages": item} if isinstance(item, list) else item for item in items]
            [values["input"]] = as_files(rows, scratch / "prompts", "prompt")
        return [each.text for each in registry.open_model(_settings(GenerateSettings, values)).generate(texts)]


@_with_flags_of(ExportSettings)
def export(model: PathLike, target: PathLike, **flags: Any) -> Path:
    """Write a model in the form in which it is served, with an adapter merged in, and check what was written.

    Args:
        model: A run folder (its best model), a checkpoint, a model folder or a Hugging Face name.
        target: A new or empty folder, a new FILE.gguf for llama.cpp and Ollama, or a new FILE.onnx.
        **flags: `dtype`, and for GGUF `quantize`.

    Returns:
        The path of `target`.

    Example:
        >>> stoker.export("runs/support", "support.gguf", quantize="q8_0")
    """
    with _in_callers_process():
        return export_model(registry.open_model(_settings(ExportSettings, {**flags, "model": model, "folder": target})))


def report(*runs: PathLike, output: PathLike | None = None) -> Path:
    """Draw a run, finished or in progress, as one HTML page that needs no network. Several runs are compared.

    Args:
        *runs: Run folders.
        output: The page to write. If unset, report.html in the run; for several runs, in the working directory.

    Returns:
        The path of the page.

    Example:
        >>> stoker.report("runs/a", "runs/b", output="comparison.html")
    """
    if not runs or not all(isinstance(run, str | os.PathLike) for run in runs):
        raise InputError("Give each run's folder as an argument, as in report(a.path, b.path).")
    return write_report([os.fspath(run) for run in runs], os.fspath(output) if output else None)


def load_model(model: PathLike) -> nn.Module:
    """Load a trained model in fp32, on the CPU and in evaluation mode. An adapter comes merged.

    Args:
        model: A run folder (its best model), a checkpoint, a model folder or a Hugging Face name.

    Example:
        >>> logits = stoker.load_model("runs/photos")(pixels)
    """
    with _in_callers_process():
        return registry.open_model(_settings(ModelSettings, {"model": model})).load()


def _listed_prompts(prompts: Any) -> list[Any] | None:
    if prompts is None or isinstance(prompts, str | Mapping):
        return None if prompts is None else [prompts]
    if not isinstance(prompts, Iterable):
        raise InputError(f"prompts is of type {type(prompts).__name__}. Give strings, or a file as input=.")
    items = (rows_of(prompts) or []) if hasattr(prompts, "itertuples") else list(prompts)
    is_one_conversation = items and all(isinstance(item, Mapping) and "role" in item for item in items)
    return [items] if is_one_conversation else items


def _settings(settings_class: type[S], keywords: Mapping[str, Any]) -> S:
    """None stands for a keyword that was not given."""
    values = {name: value for name, value in keywords.items() if value is not None}
    for name, about in settings_class.options().items():
        if about.is_duration and isinstance(values.get(name), int | float):
            values[name] = f"{values[name]:f}s"  # As in `Trainer.fit`.
    file = settings_class.parse(read_config(str(values.pop("config")))) if "config" in values else {}
    settings = settings_class.from_values(values, file)
    if missing := settings.missing_to_start():
        raise InputError(
            f"{'The data' if settings.options()[missing].positional and missing != 'model' else missing} is required."
        )
    return settings


def _train_in_new_processes(name: str, settings: Any, callbacks: Sequence[Callback]) -> RunResult:
    if callbacks:
        raise InputError("nproc starts new processes, which callbacks cannot reach. Start your program with torchrun.")
    passed = {key: value for key, value in settings.values().items() if settings.is_passed(key)}
    status = launch(
        [name, *as_arguments({key: passed[key] for key in passed if settings.options()[key].flag})], settings.nproc
    )
    if status > 128:
        signal.raise_signal(status - 128)
    elif status:
        raise (InputError if status == InputError.exit_status else TrainingError)(
            "The ranks stopped; see their message above."
        )
    return RunResult.read(settings.output_dir)


@contextmanager
def _in_callers_process(*, runs_callers_code: bool = False) -> Iterator[Path]:
    """Yield a scratch folder. Afterwards the process is as the caller had it, whatever stoker or a library has set."""
    if not _one_call_at_a_time.acquire(timeout=5):
        console.say("Waiting for a call of stoker in another thread. Use processes to run several at once.")
        _one_call_at_a_time.acquire()
    with ExitStack() as stack:
        stack.callback(_one_call_at_a_time.release)
        stack.callback(memory.restore_allocator)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(setattr, torch.backends.cuda.matmul, "fp32_precision", torch.backends.cuda.matmul.fp32_precision)
        for context in (keeping_environment(), forked_random(), clock.timing_command(), torch.inference_mode(False)):
            stack.enter_context(context)
        try:
            yield stack.enter_context(scratch_folder())
        except InputError as error:
            if flag := re.search(r"--([a-z][\w-]+)", str(error)):
                error.add_note(f"In Python, {flag[0]} is the keyword {flag[1].replace('-', '_')}.")
            raise
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            if runs_callers_code:
                raise
            raise InputError(f"{error}. Check the path.") from error
