"""What any saved language model can do: generate, answer multiple-choice questions, and be exported as GGUF."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stoker.data.chat.chat_format import is_finetuned
from stoker.data.readers import ReadOptions, Record, find_field, find_held_out, read_records, shown_path
from stoker.data.tokenizer import Tokenizer
from stoker.generation.context import fast_paths_of
from stoker.generation.context_settings import ContextSettings
from stoker.generation.generator import Completion, Generator, Prompt
from stoker.generation.options import DecodingOptions
from stoker.model_kind import PREDICTION, Evaluation, ModelKind, refuse_to_overwrite
from stoker.models.huggingface.tuning import generate_in_8_bits
from stoker.models.language import end_ids, is_language_model, load_for_inference, load_language_model, precision_for
from stoker.runtime import console
from stoker.runtime.device import Precision, varying_shapes
from stoker.runtime.errors import InputError, require
from stoker.runtime.run_folder import config_of_run
from stoker.tasks.text import exporting
from stoker.tasks.text.model import check_tokenizer_fits
from stoker.tasks.text.multiple_choice import FIELDS, choice_results, choice_scores, holds_questions, read_questions


class LanguageKind(ModelKind):
    """Subclasses say how a text or a row becomes a prompt, and how the model is scored on its own kind of data."""

    noun = "a language model"

    def __init__(self, stored: Path, settings: Any) -> None:
        super().__init__(stored, settings)
        self.is_known = is_language_model(stored)
        """False for a folder that no kind knows. Its weights can still be exported, and loading says what is wrong."""
        self.pipeline_tag = "text-generation" if self.is_known else None

    def load(self) -> nn.Module:
        return load_language_model(self.folder)

    def load_for_inference(self) -> nn.Module:
        settings = self.settings
        if self.is_in_int8 and (self.device.type != "cpu" or settings.load_in_4bit):
            raise InputError("--precision int8 is for whole weights on a CPU. Leave it out.")
        model = load_for_inference(self.folder, self.device, self.precision, in_4bit=settings.load_in_4bit)
        if self.is_in_int8:
            fast_paths_of(model)  # Rounding would fail their trials.
            generate_in_8_bits(model, self.dtype)
        return model

    @cached_property
    def precision(self) -> Precision:
        return precision_for(self.folder, self.settings.precision, self.device)

    @cached_property
    def generator(self) -> Generator:
        """On the command's device, with its weights in the command's precision."""
        model = self.load_for_inference()
        tokenizer = Tokenizer.load(self.folder)
        check_tokenizer_fits(tokenizer, model, self.folder)
        return Generator(
            model,
            tokenizer,
            other_end_ids=frozenset(end_ids(model)),
            context_settings=ContextSettings.load(self.folder),
        )

    def generate(
        self, texts: Sequence[str] | None = None, on_text: Callable[[str], None] | None = None
    ) -> Iterator[Completion]:
        settings = self.settings
        if settings.input is not None and (settings.prompt or settings.keywords):
            raise InputError(
                "--input brings its own prompts and keywords. Leave out --prompt and --keywords, or --input."
            )
        if settings.input is not None:
            prompts = self.prompts_of_rows(self._read_rows([settings.input]))
        else:
            prompts = [self.prompt_of_text(text) for text in ([settings.prompt] if texts is None else texts)]
        return self._complete(prompts, on_text)

    def predict(self) -> Iterator[dict[str, Any]]:
        self.settings = self.settings.suggest(precision="auto")  # So that it answers as `generate` does.
        rows = self._read_rows(self.settings.inputs)
        columns = dict.fromkeys(name for row in rows for name in row.fields)
        refuse_to_overwrite(columns, rows[0].path)
        skipped = self.places_without_prompt(rows)
        if skipped:
            console.say(f"Rows without a usable prompt, and so without a prediction: {len(skipped):,}.")
        asked = [row for row in rows if row.place not in skipped]
        texts = (each.text for each in (self._complete(self.prompts_of_rows(asked)) if asked else ()))
        for row in rows:
            yield columns | row.fields | {PREDICTION: None if row.place in skipped else next(texts)}
        next(texts, None)  # At its end, the generator tells of answers that were cut off.

    def places_without_prompt(self, rows: Sequence[Record]) -> set[str]:
        """Those of the rows that `predict` leaves unanswered."""
        return set()

    def evaluate(self) -> Evaluation:
        if not self.settings.reward and config_of_run(self.stored).get("reward"):
            console.say("The model was trained on a reward. To score it by that, give --reward.")
        read_options = ReadOptions.from_settings(self.settings)
        with varying_shapes():
            if self.settings.reward or not holds_questions(self.settings.data, read_options):
                return self.evaluate_on_own_data()
            questions = read_questions(self.settings.data, read_options)
            read_options.report.say()
            model = self.load_for_inference()
            with self.autocast():
                results = choice_results(model, Tokenizer.load(self.folder), questions, self.settings.batch_size)
        by_place = {question.place: own for question, own in zip(questions, results, strict=True)}
        return Evaluation(choice_scores(results), rows=self.rows_with(by_place, replace(read_options, columns=FIELDS)))

    @abstractmethod
    def evaluate_on_own_data(self) -> Evaluation:
        """On the kind of data that the model's task trains on."""

    def rows_with(
        self, results: Mapping[str, Mapping[str, Any]], read_options: ReadOptions
    ) -> Iterator[dict[str, Any]]:
        """Each row of the scored data, with the results for its place. A column of the user's is never replaced."""
        read_options = read_options.quietly()
        records = list(read_records(find_held_out(self.settings.data, read_options), read_options))
        columns = dict.fromkeys(name for record in records for name in record.fields)
        for record in records:
            own = results.get(record.place, {PREDICTION: None})
            yield columns | record.fields | {f"{name}_2" if name in columns else name: own[name] for name in own}

    def probe(self) -> Tensor | None:
        if not self.is_known:
            return None
        if (self.folder / "tokenizer.json").exists():
            Tokenizer.load(self.folder)  # A user of the folder will need it.
        return exporting.probe_logits(self.folder)

    def card_sections(self) -> list[str]:
        can_run = self.is_known and (self.folder / "tokenizer.json").exists()
        return exporting.card_sections(self.folder) if can_run else []

    def export_file(self, target: Path) -> None:
        if target.suffix.lower() != ".gguf":
            raise InputError(f"{self.settings.model} is {self.noun}, and ONNX is for classifiers. Export a FILE.gguf.")
        require("gguf", "gguf")
        from stoker.exporting.gguf.file import export_gguf

        export_gguf(self.folder, target, self.settings.dtype, self.settings.quantize)

    def read_options(self) -> ReadOptions:
        """How to read a table of prompts."""
        return ReadOptions.from_settings(self.settings, text_field=self.settings.prompt_field or "prompt")

    def prompt_of_text(self, text: str) -> Prompt:
        return Prompt(text)

    def prompts_of_rows(self, rows: Sequence[Record]) -> list[Prompt]:
        """One for each row."""
        if any(find_field(row, "keywords") for row in rows):
            raise self.untrained_on_keywords()
        return [Prompt(self.prompt_in(row), place=row.place) for row in rows]

    def prompt_in(self, row: Record) -> str:
        name = self.settings.prompt_field or "prompt"
        if (key := find_field(row, name)) is None:
            remedy = (
                "Add --chat to answer conversations." if "messages" in row.fields else "Name it with --prompt-field."
            )
            raise InputError(f'{row.place}: the row has no "{name}" or "keywords", only {list(row.fields)}. {remedy}')
        if not isinstance(text := row.fields[key], str | None):
            raise InputError(f'{row.place}: "{name}" must be text, not {text!r:.60}. Put it in quotes.')
        return text or ""

    def decoding_options(self, prompts: Sequence[Prompt]) -> DecodingOptions:
        """What the settings ask for. Flags that could have no effect on these prompts are refused."""
        if self.settings.system is not None:
            raise InputError("--system is a turn of a conversation. Add --chat, or leave it out.")
        if self.settings.tools is not None:
            raise InputError("--tools are part of a conversation. Add --chat, or leave them out.")
        return self.settings.decoding(self.generator.prompt_format)

    def untrained_on_keywords(self) -> InputError:
        return InputError(
            f"{self.settings.model} was not trained on keywords, so it would ignore them. "
            "Train it with `stoker keywords`, or add --require-keywords to force them into its text."
        )

    def _read_rows(self, inputs: Sequence[str]) -> list[Record]:
        read_options = replace(self.read_options(), include=["*"])  # Every row is answered, whatever its split.
        rows = list(read_records(find_held_out(inputs, read_options), read_options))
        read_options.report.say()
        if not rows:
            raise InputError(
                f'{shown_path(inputs[0])} has no rows. Give one on each line, such as {{"prompt": "Why?"}}.'
            )
        return rows

    def _complete(
        self, prompts: Sequence[Prompt], on_text: Callable[[str], None] | None = None
    ) -> Iterator[Completion]:
        settings = self.settings
        if settings.require_keywords and not any(prompt.keywords for prompt in prompts):
            raise InputError(
                "--require-keywords has no keywords to require. Give --keywords, or an --input that has them."
            )
        options = self.decoding_options(prompts)
        generator = self.generator
        generator.rows = settings.batch_size
        if (
            options.num_samples > 1
            and not options.temperature
            and options.num_beams == 1
            and not settings.require_keywords
        ):
            console.warn(
                "At --temperature 0 every sample is the same. Raise it, or use --num-beams for different ones."
            )
        too_long = [prompt for prompt in prompts if len(generator.window(prompt).tokens) > generator.context]
        if too_long and too_long[0].tokens:  # A conversation would lose its system turn and its question's start.
            raise InputError(
                f"{too_long[0].place or 'The prompt'} has {len(too_long[0].tokens):,} tokens, and the model's context "
                f"is {generator.context:,}. Shorten it."
            )
        if too_long:
            which = "The prompt is" if len(prompts) == 1 else f"{len(too_long)} of {len(prompts)} prompts are"
            console.say(f"{which} longer than the model's context of {generator.context} tokens, so it reads the end.")
        total = len(prompts) * options.num_samples
        on_text = on_text if total == 1 else None
        progress = "Generating" if total > 1 else ""
        completions = generator.generate(
            prompts, options, require_keywords=settings.require_keywords, on_text=on_text, progress=progress
        )
        if on_text:
            on_text("" if prompts[0].tokens else settings.before_answer(prompts[0].text))
        return self._under_autocast(completions)

    def _under_autocast(self, completions: Iterable[Completion]) -> Iterator[Completion]:
        with self.autocast():
            yield from completions


def wants_chat(folder: Path, settings: Any) -> bool:
    """Whether prompts are users' turns: as `--chat` says, or else for a model that `finetune` made."""
    chat = getattr(settings, "chat", None)
    return is_finetuned(folder) if chat is None else chat
