"""A chat model: its prompts are conversations, and it is scored on how likely it finds answers and on its own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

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
from stoker.data.chat.messages import USER, Conversation, turn
from stoker.data.chat.round_trip import RoundTrip
from stoker.data.readers import ReadOptions, Record
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import DecodingOptions
from stoker.model_kind import Evaluation
from stoker.models.huggingface.scoring import score_targets_only
from stoker.models.language import context_length, load_for_inference
from stoker.runtime import console
from stoker.runtime.errors import InputError, naming
from stoker.settings import EvaluationSettings
from stoker.tasks.finetune.dpo import pair_loss
from stoker.tasks.finetune.prompts import ChatPrompter
from stoker.tasks.finetune.recipe import rows_at_once
from stoker.tasks.finetune.scores import answer_scores, likelihood_scores, require_embeddings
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
        chat = ChatFormat.load(self.folder, system=self.settings.system)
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
        """Pairs get generated answers only if `--max-scored` asks for them."""
        settings = self.settings
        read_options = ReadOptions.from_settings(settings)
        rows = read_held_out(settings.data, read_options, self.columns)
        if (stored := stored_rows_of(self.stored)) and (seen := count_trained_on(rows, stored, self.chat)):
            read_options.report.note(
                f"The model was trained on {seen:,} of these {len(rows):,} prompts. Expect less on new ones."
            )
        model = load_for_inference(self.folder, self.device, self.precision)
        chat = replace(self.chat, notes=())  # Those have been said.
        examples, chat = encode_held_out(
            rows, chat, read_options, context=context_length(model), block_size=settings.block_size
        )
        read_options.report.say()

        require_embeddings(model, chat, examples)
        score_targets_only(model)
        trainer = self.trainer(model, partial(pair_loss, 1.0), "examples") if examples.is_pairs else self.trainer(model)
        batch_size = settings.batch_size or rows_at_once(examples, BATCH_SIZE, self.device)
        scores = likelihood_scores(trainer, examples, batch_size)
        max_scored = settings.max_scored or 0 if examples.is_pairs else settings.max_scored
        if max_scored and max_scored < len(examples.rows):
            console.say(
                f"Exact match, chrF and ended are from answers to {max_scored:,} of {len(examples.rows):,} rows."
            )
        with self.autocast():
            of_answers, _ = answer_scores(
                model,
                chat,
                examples.rows,
                max_scored,
                max_new_tokens=settings.max_new_tokens,
                rows_at_once=settings.batch_size,
            )
        return Evaluation(scores | of_answers)


KINDS = (ChatKind,)


def _scores_conversations(folder: Path, settings: Any) -> bool:
    """Any language model can be scored on conversations, and a chat model also on plain text."""
    if settings.prompt_field or settings.response_field or settings.system is not None:
        return True
    record = None if settings.text_field else first_record(settings.data, ReadOptions.from_settings(settings))
    return record is not None and (holds_conversations(record) or (is_finetuned(folder) and len(record.fields) > 1))
