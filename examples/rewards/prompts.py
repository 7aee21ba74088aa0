"""Prints rows for the rewards in checks.py, as JSONL.

python examples/rewards/prompts.py words commongen_train.jsonl > words.jsonl    # From rows with "keywords".
python examples/rewards/prompts.py records > records.jsonl                      # Made up.
"""

import json
import random
import sys
from pathlib import Path

NAMES = ["Anna", "Boris", "Chen", "Dara", "Emil", "Farah", "Gita", "Hugo", "Ines", "Jonas", "Kofi", "Lena", "Omar"]
CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Lyon", "Osaka", "Dublin", "Quito", "Accra", "Denver", "Porto", "Pune"]
JOBS = ["baker", "nurse", "pilot", "teacher", "farmer", "dentist", "painter", "lawyer", "plumber", "driver"]
TEXTS = [
    "{name} is {age} and works as a {job} in {city}.",
    "In {city} lives {name}, a {job} aged {age}.",
    "At {age}, {name} moved to {city} to be a {job}.",
]


def words(path):
    """One row for each set of three keywords."""
    lines = Path(path).read_text(encoding="utf-8").splitlines()
    sets = {frozenset(keywords): keywords for line in lines if len(keywords := json.loads(line)["keywords"]) == 3}
    return [
        {"prompt": f"Write one short sentence with the words: {', '.join(keywords)}.", "keywords": keywords}
        for keywords in sets.values()
    ]


def records(count=1000):
    """A sentence about a person, of whose four facts three are asked for."""
    draw = random.Random(0)
    rows = []
    for _ in range(count):
        facts = {"name": draw.choice(NAMES), "age": draw.randint(20, 69), "city": draw.choice(CITIES)}
        facts["job"] = draw.choice(JOBS)
        keys = draw.sample(list(facts), 3)
        request = f"Give only a JSON object with the keys {', '.join(map(json.dumps, keys))}."
        rows.append(
            {"prompt": f"{draw.choice(TEXTS).format(**facts)} {request}", "record": {k: facts[k] for k in keys}}
        )
    return rows


if __name__ == "__main__":
    for row in {"words": words, "records": records}[sys.argv[1]](*sys.argv[2:]):
        print(json.dumps(row))
