"""The inflected forms of an English word.

A stemmer alone is the wrong test for "the same word": it joins "organ" with "organization" and parts "run" from "ran".
So forms are generated, and the stemmer only confirms the reverse step, from "giraffes" back to "giraffe".
"""

import re
from functools import lru_cache

_IRREGULAR_VERBS = """
arise arose arisen|awake awoke awoken|be am is are was were been being|bear bore borne born|beat beaten|become became
begin began begun|bend bent|bet|bind bound|bite bit bitten|bleed bled|blow blew blown|break broke broken|breed bred
bring brought|build built|burn burnt burned|burst|buy bought|cast|catch caught|choose chose chosen|cling clung
come came|cost|creep crept|cut|deal dealt|dig dug|dive dove dived|do does did done|draw drew drawn
dream dreamt dreamed|drink drank drunk|drive drove driven|eat ate eaten|fall fell fallen|feed fed|feel felt
fight fought|find found|flee fled|fling flung|fly flew flown|forbid forbade forbidden|forget forgot forgotten
forgive forgave forgiven|freeze froze frozen|get got gotten|give gave given|go goes went gone|grind ground
grow grew grown|hang hung hanged|have has had|hear heard|hide hid hidden|hit|hold held|hurt|keep kept
kneel knelt kneeled|know knew known|lay laid|lead led|lean leant leaned|leap leapt leaped|learn learnt learned
leave left|lend lent|let|lie lay lain lied|light lit lighted|lose lost|make made|mean meant|meet met|mow mowed mown
overcome overcame|pay paid|put|quit|read|ride rode ridden|ring rang rung|rise rose risen|run ran|say said|see saw seen
seek sought|sell sold|send sent|set|sew sewed sewn|shake shook shaken|shine shone shined|shoot shot|show showed shown
shrink shrank shrunk|shut|sing sang sung|sink sank sunk|sit sat|sleep slept|slide slid|sling slung|smell smelt smelled
sow sowed sown|speak spoke spoken|speed sped|spell spelt spelled|spend spent|spill spilt spilled|spin spun|spit spat
split|spread|spring sprang sprung|stand stood|steal stole stolen|stick stuck|sting stung|stink stank stunk
stride strode|strike struck|string strung|swear swore sworn|sweep swept|swell swelled swollen|swim swam swum
swing swung|take took taken|teach taught|tear tore torn|tell told|think thought|throw threw thrown|tread trod trodden
understand understood|wake woke woken|wear wore worn|weave wove woven|weep wept|win won|wind wound
withdraw withdrew withdrawn|wring wrung|write wrote written
"""
_IRREGULAR_NOUNS = """
analysis analyses|cactus cacti|calf calves|child children|crisis crises|criterion criteria|elf elves|foot feet
fungus fungi|goose geese|half halves|hoof hooves|index indices|knife knives|leaf leaves|life lives|loaf loaves
louse lice|man men|matrix matrices|mouse mice|ox oxen|person people|phenomenon phenomena|scarf scarves
shelf shelves|thief thieves|tooth teeth|wife wives|wolf wolves|woman women
"""


def _table(entries: str) -> dict[str, list[str]]:
    return {base: forms for base, *forms in map(str.split, re.split(r"[|\n]", entries.strip()))}


_VERBS = _table(_IRREGULAR_VERBS)
_NOUNS = _table(_IRREGULAR_NOUNS)
# Verbs have no reverse table: as keywords, "ground", "rose" and "saw" are rarely past tenses.
_SINGULARS = {plural: singular for singular, [plural] in _NOUNS.items()}
_ENDS_IN_SHORT_VOWEL_AND_CONSONANT = re.compile(r"(?:^|[^aeiou]|qu)[aeiou][^aeiouwxy]$")


@lru_cache(maxsize=100_000)
def word_forms(word: str) -> frozenset[str]:
    """Return a lower-case word with its plurals, tenses and participles. A word of another alphabet stands alone."""
    if not (word.isascii() and word.isalpha()):
        return frozenset([word])
    return frozenset(form for base in _bases(word) for form in _inflect(base))


def _bases(word: str) -> set[str]:
    """Return the word and what it may be an inflection of."""
    if not word.endswith(("s", "ed", "ing")):
        return {word, _SINGULARS.get(word, word)}
    import snowballstemmer  # It loads every language.

    cuts = {word[:-size] + ending for size in range(1, 5) for ending in ("", "e", "y")}
    bases = {cut for cut in cuts if len(cut) > 2 and word in _inflect(cut)}
    stem = snowballstemmer.stemmer("english").stemWord
    return {word, _SINGULARS.get(word, word)} | {base for base in bases if stem(base) == stem(word)}


def _inflect(base: str) -> set[str]:
    if len(base) < 3 and base not in _VERBS and base not in _NOUNS:
        return {base} if len(base) < 2 or re.search("[aeiou]", base) else {base, base + "s"}  # "tvs", but not "as"
    roots = _roots(base)
    past = _VERBS.get(base, [re.sub(r"(?<=[^aeiou])y$", "i", root).removesuffix("e") + "ed" for root in roots])
    return {base, *_plurals(base), *past, *(_participle(root) for root in roots)}


def _roots(base: str) -> list[str]:
    """Return the spellings that a suffix attaches to: "stop" doubles its consonant, "visit" and "travel" may."""
    if not _ENDS_IN_SHORT_VOWEL_AND_CONSONANT.search(base):
        return [base]
    doubled = base + ("k" if base.endswith("c") else base[-1])
    has_one_syllable = len(re.findall("[aeiouy]+", base)) == 1
    return [doubled] if has_one_syllable else [base, doubled]


def _participle(root: str) -> str:
    if root.endswith("ie"):
        return root[:-2] + "ying"
    return re.sub(r"(?<=.[^eoy])e$", "", root) + "ing"


def _plurals(base: str) -> list[str]:
    if re.search(r"(s|x|z|sh)$", base):
        regular = [base + "es"]
    elif re.search(r"(o|ch)$", base):
        regular = [base + "s", base + "es"]
    elif re.search(r"[^aeiou]y$", base):
        regular = [base[:-1] + "ies"]
    else:
        regular = [base + "s"]
    return regular + _NOUNS.get(base, []) + ([base[:-3] + "men"] if base.endswith("man") else [])
