"""Puts a conversation to a model, and takes its answer out of the template's markup."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import product

from stoker.data.chat.chat_format import CALL, ChatFormat
from stoker.data.chat.messages import ASSISTANT, TOOL, Conversation, turn
from stoker.data.chat.template import ANSWER, END_THINK, EXCHANGE, THINK
from stoker.generation.characters import Continuation
from stoker.generation.generator import Prompt
from stoker.runtime.errors import InputError, naming

Ids = tuple[int, ...]

_THOUGHT = "Zq4thought"
_WITH_THOUGHT = EXCHANGE[1] | {"reasoning_content": _THOUGHT}
_AFTER_A_CALL = (
    EXCHANGE[0],
    turn(ASSISTANT, "") | {"tool_calls": [CALL]},
    turn(TOOL, "done") | {"tool_call_id": CALL["id"], "name": "f"},
)


class ChatPrompter:
    """Makes prompts whose completions hold the answer alone, after any reasoning in <think>.

    Hiding special tokens is not enough: gpt-oss opens an answer with `<|channel|>final<|message|>`.
    """

    def __init__(self, chat: ChatFormat) -> None:
        self.chat = chat
        prompt, written = chat.split_at(Conversation(EXCHANGE), 1)
        opening = written.partition(ANSWER)[0]
        self._opening = self._ids_after(prompt, opening.rstrip(" "))
        self._lead = opening[len(opening.rstrip(" ")) :] if opening.strip() else opening
        self._openings: dict[Ids, str] = {}
        """Each way in which an answer may begin, and what is shown for it."""
        self._ends_of_thought: set[Ids] = set()
        for earlier, answer in product((EXCHANGE[:1], _AFTER_A_CALL), (EXCHANGE[1], _WITH_THOUGHT)):
            with suppress(InputError):
                self._learn_markup(*chat.split_at(Conversation((*earlier, answer)), len(earlier)))
        self._openings.pop((), None)

    def prompt(self, conversation: Conversation) -> Prompt:
        """What has the model generate the conversation's next turn."""
        with naming(conversation.place):
            tokens = tuple(self.chat.prompt_ids(conversation))
        question = conversation.messages[-1]["content"] if conversation.messages else ""
        decode = partial(self.answer_text, tokens)
        return Prompt(question, place=conversation.place, tokens=tokens, decode=decode, opening=self._opening)

    def answer_text(self, prompt: Ids, answer: Sequence[int]) -> str:
        """The text of an answer's tokens. What may yet become markup is held back, so more tokens only add to it."""
        ids = tuple(answer)
        if any(ids == markup[: len(ids)] for markup in self._openings):
            return ""
        opening = max((markup for markup in self._openings if markup == ids[: len(markup)]), key=len, default=())

        def text(start: int, stop: int) -> str:
            return Continuation(self.chat.tokenizer, prompt + ids[:start]).text(ids[start:stop])

        shown = self._openings.get(opening, "")
        ends = sorted(self._ends_of_thought, key=len, reverse=True)
        for start, end in product(range(len(opening), len(ids)), ends):
            if (found := ids[start : start + len(end)]) == end[: len(found)]:
                rest = f"{END_THINK}\n\n{text(start + len(end), len(ids))}" if found == end else ""
                return shown + text(len(opening), start).removeprefix(self._lead) + rest
        return shown + text(len(opening), len(ids)).removeprefix(self._lead)

    def _learn_markup(self, prompt: str, written: str) -> None:
        opening, thought, between = written.partition(ANSWER)[0].partition(_THOUGHT)
        if not thought and opening.strip():
            self._openings.setdefault(self._ids_after(prompt, opening.rstrip(" ")), "")
        elif self.chat.markers.spelt_in(between):
            self._openings.setdefault(self._ids_after(prompt, opening), THINK + "\n")
            self._ends_of_thought.add(self._ids_after(_THOUGHT, between.lstrip()))

    def _ids_after(self, earlier: str, text: str) -> Ids:
        return tuple(self.chat.ids_of(earlier + text)[len(self.chat.ids_of(earlier)) :])
