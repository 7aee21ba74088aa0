"""Shows a row as the model gets it, with its targets marked."""

import re
import textwrap
from itertools import pairwise

import numpy as np

from stoker.data.chat.dataset import ChatDataset, Example, TokenSequence
from stoker.data.tokenizer import Tokenizer

OPEN, CLOSE = "[[", "]]"
_LONGEST_STRETCH = 480
_MOST_STRETCHES = 6
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def preview(examples: ChatDataset, tokenizer: Tokenizer) -> str:
    """One real row, for the console: the first with a tool call if there is one, since more can go wrong there."""
    index = next((index for index, row in enumerate(examples.rows) if _has_call(row)), 0)
    heading = f"{examples.rows[index].place}, as the model reads it. The targets are between {OPEN} and {CLOSE}:"
    if not examples.is_pairs:
        return f"{heading}\n{_indented(examples[index], tokenizer)}"
    chosen, rejected = (_indented(side, tokenizer) for side in examples[index])
    return f"{heading}\n  Chosen\n{chosen}\n  Rejected\n{rejected}"


def marked(sequence: TokenSequence, tokenizer: Tokenizer) -> str:
    """A sequence's text, with its targets in brackets. Long stretches lose their middle."""
    edges = [0, *(np.flatnonzero(np.diff(sequence.targets)) + 1).tolist(), len(sequence.ids)]
    stretches = []
    done = 0
    for start, stop in pairwise(edges[: _MOST_STRETCHES + 1]):
        # Decoded from the start each time, as some tokenizers drop the space that opens a text.
        text = tokenizer.decode(sequence.ids[:stop], show_special=True)
        stretch = _shortened(text[done:])
        stretches.append(OPEN + stretch + CLOSE if sequence.targets[start] else stretch)
        done = len(text)
    shown = "".join(stretches) + (" ..." if len(edges) - 1 > _MOST_STRETCHES else "")
    return _printable(shown)


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0]).strip("'"), text)


def _has_call(row: object) -> bool:
    return any("tool_calls" in message for message in getattr(row, "messages", ()))


def _indented(example: Example, tokenizer: Tokenizer) -> str:
    texts = [marked(sequence, tokenizer) for sequence in example[:2]]
    return textwrap.indent("\n(and, as the template rewrites earlier turns)\n".join(texts), "    ")


def _shortened(text: str) -> str:
    half = _LONGEST_STRETCH // 2
    return text if len(text) <= _LONGEST_STRETCH + 40 else f"{text[:half]} ... {text[-half:]}"
