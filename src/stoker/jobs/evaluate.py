"""`stoker evaluate`: finds which kind of model it was given, and prints its scores."""

import json
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from stoker.data.corpus import TextOptions, tokenize_for_evaluation
from stoker.data.tokenizer import Tokenizer
from stoker.jobs.evaluate_settings import EvaluateSettings
from stoker.jobs.model_source import model_folder
from stoker.jobs.text.scores import LanguageScores
from stoker.models.language import context_length, load_language_model
from stoker.runtime.device import choose_device, choose_precision
from stoker.runtime.errors import InputError
from stoker.runtime.files import without_nan
from stoker.trainer import Trainer

LONGEST_DEFAULT_WINDOW = 2048
_TELLTALES = {"keywords.json": "keywords_evaluation", "preprocessor_config.json": "classify_evaluation"}


def run(settings: EvaluateSettings) -> None:
    folder = model_folder(settings.model)
    module = next((module for file, module in _TELLTALES.items() if (folder / file).exists()), None)
    evaluate = import_module(f"stoker.jobs.{module}").evaluate if module else evaluate_language_model
    scores = evaluate(folder, settings)
    if settings.json:
        print(json.dumps(without_nan(scores), ensure_ascii=False))
        return
    numbers = {name: value for name, value in scores.items() if isinstance(value, int | float)}
    width = max(map(len, numbers))
    for name, value in numbers.items():
        print(f"{name.replace('_', ' '):<{width}}  {value:{',' if isinstance(value, int) else '.4f'}}")


def evaluate_language_model(folder: Path, settings: EvaluateSettings) -> dict[str, Any]:
    device = choose_device(settings.device)
    precision = choose_precision(settings.precision, device)
    with tempfile.TemporaryDirectory() as scratch:
        options = TextOptions(encoding=settings.encoding, text_field=settings.text_field)
        file = tokenize_for_evaluation(settings.data, Tokenizer.load(folder), options, Path(scratch, "data"))
        if len(file) < 2:
            raise InputError(f"{', '.join(settings.data)} has under two tokens, so there is nothing to predict.")
        model = load_language_model(folder).to(device)
        context = context_length(model)
        block_size = settings.block_size or min(context, LONGEST_DEFAULT_WINDOW)
        if block_size > context:
            raise InputError(f"--block-size {block_size} is longer than the model's context of {context}. Lower it.")
        scores = LanguageScores(file, block_size, settings.batch_size or max(2048 // block_size, 1))
        trainer = Trainer(model)
        trainer.compile(mixed_precision=False if precision == "fp32" else precision)
        return scores(trainer) | {"count": scores.count}
