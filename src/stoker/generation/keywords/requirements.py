"""How far a text is from holding every required keyword, and which tokens bring it closer.

A keyword is met when the decoded text has it, by the same test that scores coverage. So the model may inflect it or
split it into any tokens, and "cat" is missing again if the next token turns it into "category".
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.data.tokenizer import Tokenizer
from stoker.generation.characters import Continuation
from stoker.generation.keywords.matching import has_unspaced_script, missing_keywords, spellings
from stoker.generation.search import Tokens
from stoker.runtime.errors import InputError

# What parts a keyword from any word or number before it. Later marks serve a tokenizer that has no space.
_BREAKS = " ，、。;\n"


@dataclass(frozen=True)
class KeywordProgress:
    """The state of one text."""

    needed: int
    """How many more tokens are enough for all the keywords."""
    choices: tuple[tuple[int, ...], ...] = ()
    """Groups of tokens that begin or carry on a missing keyword. The likeliest of each group is worth trying."""


class SpeltKeyword:
    """The token sequences that write one keyword."""

    def __init__(self, keyword: str, tokenizer: Tokenizer) -> None:
        self.keyword = keyword
        bare = _spell(keyword, tokenizer)
        self.anywhere = bare
        """The spellings that give the keyword after any text, and leave that text's last word whole."""
        self.after_break: list[Tokens] = []
        """Those that would run together with a word before them, as "$5" does with "costs"."""
        if not has_unspaced_script(keyword[0]):
            self.anywhere = next(filter(None, (_spell(keyword, tokenizer, mark) for mark in _BREAKS)), bare)
            self.after_break = bare
        if not self.anywhere:
            raise InputError(
                f"The model's tokenizer cannot spell the keyword {keyword!r}. "
                "Leave it out, or train one that can, with `stoker keywords --tokenizer bpe`."
            )
        self.shortest = min(self.anywhere, key=len)
        self.rests: dict[Tokens, list[Tokens]] = defaultdict(list)
        """For each beginning of a spelling, the ways to finish it."""
        for spelling in self.anywhere + self.after_break:
            for cut in range(1, len(spelling)):
                self.rests[spelling[:cut]].append(spelling[cut:])


class Requirements:
    """The keywords that must appear in a prompt's `opening` or in the tokens that follow it."""

    def __init__(self, keywords: Sequence[str], tokenizer: Tokenizer, prompt: Sequence[int], opening: str = "") -> None:
        self._continuation = Continuation(tokenizer, prompt)
        self._opening = opening
        self._keywords = {keyword: SpeltKeyword(keyword, tokenizer) for keyword in keywords}
        self._holders = _holders(list(self._keywords))

    def progress(self, tokens: Tokens) -> KeywordProgress:
        """Return the state of the text that these new tokens make."""
        text = self._text(tokens)
        lacking = missing_keywords(self._keywords, text)
        missing = [self._keywords[keyword] for keyword in lacking if self._holders.get(keyword) not in lacking]
        choices: list[tuple[int, ...]] = []
        saved = 0
        for spelt in missing:
            starts = spelt.anywhere
            if spelt.after_break and not missing_keywords([spelt.keyword], text[-2:] + spelt.keyword):
                starts = starts + spelt.after_break
            # The shortest spelling is always on offer: that is what makes `needed` a guarantee.
            choices += [tuple(spelling[0] for spelling in starts), spelt.shortest[:1]]
            if rests := self._rests(spelt, tokens, lacking):
                choices += [tuple(rest[0] for rest in rests), min(rests, key=len)[:1]]
                saved = max(saved, len(spelt.shortest) - min(map(len, rests)))
        return KeywordProgress(sum(len(spelt.shortest) for spelt in missing) - saved, tuple(choices))

    def _rests(self, spelt: SpeltKeyword, tokens: Tokens, lacking: Sequence[str]) -> list[Tokens]:
        """Return the ways to finish the keyword from where the tokens have got to, at the cost of no other."""

        def gives_it(rest: Tokens) -> bool:
            after = missing_keywords(self._keywords, self._text(tokens + rest))
            return spelt.keyword not in after and set(after) <= set(lacking)

        return [
            rest
            for begun, rests in spelt.rests.items()
            if tokens[-len(begun) :] == begun
            for rest in rests
            if begun + rest in spelt.anywhere or gives_it(rest)
        ]

    def _text(self, tokens: Tokens) -> str:
        return self._opening + self._continuation.text(tokens)


def can_spell(keyword: str, tokenizer: Tokenizer) -> bool:
    """Tell whether a model with this tokenizer can encode the keyword."""
    return bool(_spell(keyword, tokenizer))


def _spell(keyword: str, tokenizer: Tokenizer, lead: str = "") -> list[Tokens]:
    forms = [lead + form for form in spellings(keyword)]
    spelt = tokenizer.encode_quietly([form for form in forms if not tokenizer.unknown_characters(form)])
    return [tuple(tokens) for tokens in spelt if not missing_keywords([keyword], tokenizer.decode(tokens))]


def _holders(keywords: Sequence[str]) -> dict[str, str]:
    """Map each keyword that comes with another, as "door" does with "red door", to that one, so it costs no tokens."""
    free: list[str] = []
    holders = {}
    for keyword in sorted(keywords, key=len, reverse=True):
        holding = (other for other in free if not any(missing_keywords([keyword], form) for form in spellings(other)))
        if holder := next(holding, None):
            holders[keyword] = holder
        else:
            free.append(keyword)
    return holders
