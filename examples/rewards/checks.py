"""Two rewards for `stoker finetune --reward`. prompts.py writes rows for them.

Both give partial credit, so that a model which seldom gets all of it right has something to climb.
"""

import json
import re

SENTENCE = re.compile(r"[A-Z][a-z]*(,? [A-Za-z][a-z'-]*){4,15}\.")
OF_THE_PROMPT = {"write", "short", "sentence", "sentences", "word", "words"}
LINKS = {"and", "or"}


def uses_the_words(completions, keywords, **columns):
    """The share of the keywords that an answer uses, less half a point for each way of dodging the task."""
    rewards = []
    for answer, wanted in zip(completions, keywords, strict=True):
        dodges = [
            not SENTENCE.fullmatch(answer.strip()),
            bool(OF_THE_PROMPT.difference(wanted).intersection(words_of(answer))),
            is_a_list(answer, wanted),
        ]
        rewards.append(share_used(answer, wanted) - sum(dodges) / 2)
    return rewards


def share_used(answer, wanted):
    return sum(not forms(keyword).isdisjoint(words_of(answer)) for keyword in wanted) / len(wanted)


def is_a_list(answer, wanted):
    """Whether three keywords stand in a row, with nothing but commas, "and" or "or" between them."""
    known = set().union(*map(forms, wanted))
    return "kkk" in "".join("k" if word in known else "-" for word in words_of(answer) if word not in LINKS)


def words_of(answer):
    return re.findall(r"[a-z]+", answer.lower())


def forms(word):
    """Its regular forms, and some that no one would write."""
    stems = (word, word.removesuffix("e"), word + word[-1], re.sub("y$", "i", word))
    return {word, word + "s"} | {stem + ending for stem in stems for ending in ("es", "ed", "ing")}


def has_the_fields(completions, record, **columns):
    """1 for a JSON object that is the row's record, with nothing around it. Half is for the keys, half for values."""
    rewards = []
    for answer, wanted in zip(completions, record, strict=True):
        start, end = answer.find("{"), answer.find("}") + 1
        try:
            found = json.loads(answer[start:end])
        except ValueError:
            rewards.append(0.0)
            continue
        keys = len(found.keys() & wanted.keys()) / len(found.keys() | wanted.keys())
        values = sum(found.get(key) == value for key, value in wanted.items()) / len(wanted)
        is_alone = answer.strip() == answer[start:end]
        rewards.append((keys + values) / 2 * (1 if is_alone else 0.5))
    return rewards
