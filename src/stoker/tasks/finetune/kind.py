"""A chat model: its prompts are conversations, and it is scored on how likely it finds answers and on its own."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import nn

from stoker.data.chat.chat_format import ChatFormat, is_finetuned
from stoker.data.chat.columns import Columns, holds_conversations
from stoker.data.chat.loading import (
    count_trained_on,
    encode_held_out,
    first_record,
    looking_for,
    questions_in,
    read_held_out,
    stored_rows_of,
)
from stoker.data.chat.messages import USER, Conversation, Preference, Row, is_blank, sides, turn
from stoker.data.chat.parsing import RowParser
from stoker.data.chat.round_trip import RoundTrip
from stoker.data.readers import ReadOptions, Record, find_field, find_held_out, read_records, shown_path
from stoker.generation.chat import ChatPrompter
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import DecodingOptions
from stoker.model_kind import Evaluation
from stoker.models.huggingface.scoring import score_targets_only
from stoker.models.language import context_length
from stoker.reporting.intervals import joined
from stoker.runtime import console
from stoker.runtime.errors import InputError, naming
from stoker.runtime.run_folder import config_of_run
from stoker.settings import EvaluationSettings
from stoker.tasks.finetune.dpo import pair_loss
from stoker.tasks.finetune.judging import Answer, JudgedAnswers
from stoker.tasks.finetune.recipe import rows_at_once
from stoker.tasks.finetune.rewards import Answered, Reward, needs_answers, reward_rows
from stoker.tasks.finetune.scores import generate_answers, likelihood_scores, require_embeddings, scored_rows
from stoker.tasks.text import CHAT_TOKENS
from stoker.tasks.text.kind import LanguageKind, wants_chat

BATCH_SIZE = 32


class ChatKind(LanguageKind):
    @classmethod
    def claims(cls, folder: Path, settings: Any) -> bool:
        if isinstance(settings, EvaluationSettings):
            return _scores_conversations(folder, settings)
        return wants_chat(folder, settings)

    @cached_property
    def chat(self) -> ChatFormat:
        chat = ChatFormat.load(
            self.folder, system=self.settings.system, tools_file=getattr(self.settings, "tools", None)
        )
        for note in chat.notes:
            console.say(note)
        return chat

    @cached_property
    def prompter(self) -> ChatPrompter:
        return ChatPrompter(self.chat)

    @cached_property
    def generator(self) -> Generator:
        """It stops at the end of a turn."""
        end_ids = self.chat.end_ids
        generator = super().generator
        generator.other_end_ids |= end_ids
        return generator

    @property
    def columns(self) -> Columns:
        """Those that the settings name, or else those that the model was trained on."""
        named = Columns(self.settings.prompt_field, getattr(self.settings, "response_field", None))
        return self.chat.columns if named == Columns() else named

    def read_options(self) -> ReadOptions:
        return looking_for(self.columns, ReadOptions.from_settings(self.settings))

    def prompt_of_text(self, text: str) -> Prompt:
        if self.settings.keywords:
            raise InputError("A chat takes no --keywords. Ask for them in --prompt, or add --no-chat.")
        if not text.strip():
            raise InputError("A chat model needs something to answer. Give --prompt or --input, or add --no-chat.")
        return self.prompt_of_turns([turn(USER, text)])

    def prompt_of_turns(self, messages: Sequence[Any]) -> Prompt:
        return self.prompter.prompt(Conversation(tuple(messages)))

    def places_without_prompt(self, rows: Sequence[Record]) -> set[str]:
        """An empty cell is nothing to answer. Any other bad row stops the command, unless it is to be skipped."""
        read_options = replace(self.read_options().quietly(), skip_bad_rows=True)
        parser = RowParser(self.columns, read_options, answers_needed=False)
        usable = {row.place for row in parser.rows(rows)}
        names = (parser.columns_read.prompt or "").split(",")

        def is_empty(row: Record) -> bool:
            return all((key := find_field(row, name)) and is_blank(row.fields[key]) for name in names)

        return {row.place for row in rows if self.settings.skip_bad_rows or is_empty(row)} - usable

    def prompts_of_rows(self, rows: Sequence[Record]) -> list[Prompt]:
        read_options = self.read_options()
        questions = questions_in(rows, self.columns, read_options)
        chat = self.chat.extended_for(questions)
        for note in chat.notes[len(self.chat.notes) :]:
            read_options.report.note(note)
        read_options.report.say()
        round_trip = RoundTrip(chat.template)
        for question in questions:
            with naming(question.place):
                round_trip.check_question(chat.prepared(question))
        return list(map(ChatPrompter(chat).prompt, questions))

    def decoding_options(self, prompts: Sequence[Prompt]) -> DecodingOptions:
        return self.settings.decoding(None, is_chat=True)

    def evaluate_on_own_data(self) -> Evaluation:
        """With `--reward`, rows need no answers."""
        settings = self.settings
        options = settings.decoding(None, is_chat=True)
        read_options = self.read_options()
        rewarded = RewardedRows(settings, self.columns, read_options) if settings.reward else None
        answered = rewarded.answered if rewarded else self._rows_with_answers(read_options)
        rows: Sequence[Row] = rewarded.prompts if rewarded and not answered else answered
        if (stored := stored_rows_of(self.stored)) and (seen := count_trained_on(rows, stored, self.chat)):
            read_options.report.note(
                f"The model was trained on {seen:,} of these {len(rows):,} prompts. Expect less on new ones."
            )
        model = self.load_for_inference()
        chat = replace(self.chat, notes=())  # Those have been said.
        of_likelihood: dict[str, float] = {}
        if answered:
            of_likelihood, rows, chat = self._likelihood(model, answered, chat, read_options)
        else:
            chat = chat.extended_for([sides(row)[0] for row in rows])
            read_options.report.say()

        with self.autocast():
            answers = generate_answers(
                model, chat, self._rows_to_answer(rows), options, self._max_new_tokens(), settings.batch_size
            )
        judged = JudgedAnswers(answers, rewarded.rewards_of(answers) if rewarded else [])
        scores = joined(of_likelihood, judged.scores())
        return Evaluation(scores, rows=self.rows_with(judged.results(), read_options), unfit=judged.unfit)

    def _rows_with_answers(self, read_options: ReadOptions) -> list[Row]:
        try:
            return read_held_out(self.settings.data, read_options, self.columns, self.chat.tools)
        except InputError as error:
            if not config_of_run(self.stored).get("reward"):
                raise
            raise InputError(f"{error} If the rows have no answers, give --reward to score them.") from error

    def _likelihood(
        self, model: nn.Module, rows: list[Row], chat: ChatFormat, read_options: ReadOptions
    ) -> tuple[dict[str, float], Sequence[Row], ChatFormat]:
        """The scores of the rows' own answers, the rows that could be scored, and the format that they needed."""
        examples, chat = encode_held_out(
            rows, chat, read_options, context=context_length(model), block_size=self.settings.block_size
        )
        read_options.report.say()
        require_embeddings(model, chat, examples)
        score_targets_only(model)
        trainer = self.trainer(model, partial(pair_loss, 1.0), "examples") if examples.is_pairs else self.trainer(model)
        batch_size = self.settings.batch_size or rows_at_once(examples, BATCH_SIZE, self.device)
        return likelihood_scores(trainer, examples, batch_size), examples.rows, chat

    def _max_new_tokens(self) -> int | None:
        """A rewarded answer need not be like the row's own, so it gets the room that it had in training."""
        if self.settings.max_new_tokens or not self.settings.reward:
            return self.settings.max_new_tokens
        most = config_of_run(self.stored).get("max_new_tokens") or CHAT_TOKENS
        console.say(f"Answers get --max-new-tokens {most}. Give the same to a model that you compare.")
        return most

    def _rows_to_answer(self, rows: Sequence[Row]) -> list[Row]:
        """Pairs get generated answers only where a flag asks for them."""
        settings = self.settings
        most = settings.max_scored
        if most == 0 and (settings.reward or settings.predictions):
            raise InputError("--reward and --predictions need answers, and --max-scored 0 generates none. Raise it.")
        if most is None and isinstance(rows[0], Preference) and not (settings.reward or settings.predictions):
            return []
        if most and most < len(rows):
            console.say(f"Answers are generated and scored for {most:,} of {len(rows):,} rows.")
        return scored_rows(rows, most)


class RewardedRows:
    """The rows of `evaluate --reward`, as its functions see them."""

    def __init__(self, settings: Any, columns: Columns, read_options: ReadOptions) -> None:
        self._reward = Reward(settings)
        records = list(read_records(find_held_out(settings.data, read_options), read_options))
        rows = reward_rows(records, columns, read_options, answers_needed=needs_answers(settings))
        if not rows:
            raise InputError(f'{shown_path(settings.data[0])} has no rows. Give some, such as {{"prompt": "Why?"}}.')
        self._reward.check(rows)
        self._rows = {row.place: row for row in rows}
        self.prompts = [row.conversation for row in rows]
        self.answered: list[Row] = []
        """The same rows with their own answers, if all have one. The usual scores then apply too."""
        # A column that is only there for the reward must not be guessed to be the answer.
        if columns.response or holds_conversations(records[0]):
            with suppress(InputError):
                answered = read_held_out(settings.data, read_options.quietly(), columns)
                if [_last_question(sides(row)[0]) for row in answered] == [row.question for row in rows]:
                    self.answered = answered

    def rewards_of(self, answers: Sequence[Answer]) -> list[dict[str, float]]:
        """For each answer "reward", each function's part if there are several, and its "length" in tokens."""
        last = {number: answer for number, answer in enumerate(answers) if answer.is_last}
        judged = self._reward(
            [Answered(self._rows[own.place], own.generated.text, own.token_ids) for own in last.values()]
        )
        parts = {f"reward_{name}": values for name, values in judged.parts.items() if len(judged.parts) > 1}
        if all(total is None for total in judged.totals):
            raise InputError("The reward gave None for every answer, so there is nothing to score. Mend the function.")
        parts["length"] = [len(own.token_ids) for own in last.values()]
        rewards: list[dict[str, float]] = [{} for _ in answers]
        for name, values in ({"reward": judged.totals} | parts).items():
            for number, value in zip(last, values, strict=True):
                rewards[number] |= {} if value is None else {name: value}
        return rewards


KINDS = (ChatKind,)


def _last_question(row: Conversation) -> str | None:
    """None unless the row ends with its answer."""
    return row.messages[-2]["content"] if len(row.messages) > 1 and len(row.messages) - 1 in row.answers() else None


def _scores_conversations(folder: Path, settings: Any) -> bool:
    """Any language model can be scored on conversations, and a chat model also on plain text."""
    if (
        settings.reward
        or settings.tools
        or settings.prompt_field
        or settings.response_field
        or settings.system is not None
    ):
        return True
    record = None if settings.text_field else first_record(settings.data, ReadOptions.from_settings(settings))
    return record is not None and (holds_conversations(record) or (is_finetuned(folder) and len(record.fields) > 1))
