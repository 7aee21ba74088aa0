"""Two rewards for `stoker finetune --reward`. prompts.py writes rows for them.

Both give partial credit, so that a model which seldom gets all of it right has something to climb.
"""

import json
import re

SENTENCE = re.compile(r"[A-Z][a-z]*(,? [A-Za-z][a-z'-]*){4,}\.")
OF_THE_PROMPT = {"write", "short", "sentence", "sentences", "word", "words"}
MARKS = {",": ",", "and": ",", "or": ",", "a": "", "an": "", "the": ""}


def uses_the_words(completions, keywords, **columns):
    """1 for one short sentence with all of the keywords. Reciting the prompt or listing them earns nothing."""
    rewards = []
    for answer, wanted in zip(completions, keywords, strict=True):
        words = words_of(answer)
        share = share_used(answer, wanted)
        reward = 1 if share == 1 else share / 2
        reward -= 0.02 * min(max(len(words) - 10, 0), 20)
        if not SENTENCE.fullmatch(answer.strip()):
            reward -= 0.25
        if OF_THE_PROMPT.difference(wanted).intersection(words) or is_a_list(answer, wanted):
            reward -= 1
        rewards.append(reward)
    return rewards


def share_used(answer, wanted):
    return sum(not forms(keyword).isdisjoint(words_of(answer)) for keyword in wanted) / len(wanted)


def is_a_list(answer, wanted):
    """As in "dog, run, park" or "a dog, a run and a park"."""
    known = set().union(*map(forms, wanted))
    shape = "".join("k" if word in known else MARKS.get(word, "-") for word in re.findall(r"[a-z]+|,", answer.lower()))
    return bool(re.search("k,+k,+k", shape)) or " ".join(wanted) in " ".join(words_of(answer))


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
