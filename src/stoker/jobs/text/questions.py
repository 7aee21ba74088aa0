"""`stoker evaluate` on multiple-choice questions, which a language model of any job can be asked."""

from pathlib import Path

from stoker.data.questions import holds_questions, read_questions
from stoker.data.readers import Reading
from stoker.data.tokenizer import Tokenizer
from stoker.jobs.settings import EvaluationSettings
from stoker.models.choice_scores import choice_scores
from stoker.models.kinds import kind_of
from stoker.models.language import load_language_model
from stoker.runtime import console
from stoker.runtime.device import autocast, choose_device, choose_precision


def question_scores(folder: Path, settings: EvaluationSettings) -> dict[str, float] | None:
    """None unless the data is questions."""
    reading = Reading.from_settings(settings)
    if kind_of(folder) == "classifier" or not holds_questions(settings.data, reading):
        return None
    device = choose_device(settings.device)
    precision = choose_precision(settings.precision, device)
    questions = read_questions(settings.data, reading)
    for line in reading.account.lines():
        console.say(line)
    tokenizer = Tokenizer.load(folder)
    model = load_language_model(folder).to(device)
    with autocast(device, precision):
        return choice_scores(model, tokenizer, questions, settings.batch_size)
