"""How far a text is from holding every required keyword, and which tokens bring it closer.

A keyword is met when the decoded text has it, by the same test that scores coverage. So the model may inflect it or
split it into any tokens, and "cat" is missing again if the next token turns it into "category".
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.data.keywords.matching import is_letter, missing_keywords, spellings
from stoker.data.tokenizer import Tokenizer
from stoker.models.decoding.characters import Continuation
from stoker.models.decoding.search import Tokens
from stoker.runtime.errors import InputError


@dataclass(frozen=True)
class Progress:
    """The state of one text."""

    needed: int
    """How many more tokens are enough for all the keywords."""
    choices: tuple[tuple[int, ...], ...] = ()
    """Groups of tokens that begin or carry on a missing keyword. The likeliest of each group is worth trying."""


class SpeltKeyword:
    """The token sequences that write one keyword."""

    def __init__(self, keyword: str, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._keyword = tokenizer, keyword
        forms = spellings(keyword)
        bare = self._spell(forms)
        # After a letter, a word needs a space before it, or it would be a fragment of a longer one.
        spaced = self._spell([" " + form for form in forms]) if is_letter(keyword[0]) else []
        self.anywhere = spaced or bare
        self.after_break = bare if spaced else []
        if not self.anywhere:
            raise InputError(
                f"The model's tokenizer cannot spell the keyword {keyword!r}. "
                "Leave it out, or train with a tokenizer that has its characters (--tokenizer bpe has all)."
            )
        self.shortest = min(self.anywhere, key=len)
        self.rests: dict[Tokens, list[Tokens]] = defaultdict(list)
        """For each beginning of a spelling, the ways to finish it."""
        for spelling in self.anywhere + self.after_break:
            for cut in range(1, len(spelling)):
                self.rests[spelling[:cut]].append(spelling[cut:])

    def _spell(self, forms: Sequence[str]) -> list[Tokens]:
        tokenizer = self._tokenizer
        spelt = tokenizer.encode_quietly([form for form in forms if not tokenizer.unknown_characters(form)])
        return [tuple(tokens) for tokens in spelt if not missing_keywords([self._keyword], tokenizer.decode(tokens))]


class Requirements:
    """The keywords that must appear in a prompt's `opening` or in the tokens that follow it."""

    def __init__(self, keywords: Sequence[str], tokenizer: Tokenizer, prompt: Sequence[int], opening: str = "") -> None:
        self._continuation = Continuation(tokenizer, prompt)
        self._opening = opening
        self._keywords = {keyword: SpeltKeyword(keyword, tokenizer) for keyword in _without_implied(keywords)}

    def progress(self, tokens: Tokens) -> Progress:
        """Return the state of the text that these new tokens make."""
        text = self._text(tokens)
        missing = [self._keywords[keyword] for keyword in missing_keywords(self._keywords, text)]
        choices: list[tuple[int, ...]] = []
        saved = 0
        for keyword in missing:
            starts = keyword.anywhere + ([] if is_letter(text[-1:]) else keyword.after_break)
            # The shortest spelling is always on offer: that is what makes `needed` a guarantee.
            choices += [tuple(spelling[0] for spelling in starts), keyword.shortest[:1]]
            if rests := self._rests(keyword, tokens):
                choices += [tuple(rest[0] for rest in rests), min(rests, key=len)[:1]]
                saved = max(saved, len(keyword.shortest) - min(map(len, rests)))
        return Progress(sum(len(keyword.shortest) for keyword in missing) - saved, tuple(choices))

    def _rests(self, keyword: SpeltKeyword, tokens: Tokens) -> list[Tokens]:
        """Return the ways to finish the keyword from where the tokens have got to."""
        return [
            rest
            for begun, rests in keyword.rests.items()
            if tokens[-len(begun) :] == begun
            for rest in rests
            if begun + rest in keyword.anywhere or not is_letter(self._text(tokens[: -len(begun)])[-1:])
        ]

    def _text(self, tokens: Tokens) -> str:
        return self._opening + self._continuation.text(tokens)


def _without_implied(keywords: Sequence[str]) -> list[str]:
    """Leave out each keyword that another one holds, as "red door" holds "door", so that it is not counted twice."""
    kept = list(keywords)
    for keyword in sorted(keywords, key=len):
        others = list(kept)
        others.remove(keyword)
        if any(not missing_keywords([keyword], other) for other in others):
            kept = others
    return kept
