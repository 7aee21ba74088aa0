"""Constrained answers of a random model, which would write anything else, against the `jsonschema` package."""

import json
import random
import socket

import jsonschema
import pytest
from chat_samples import WEATHER, user, write_model, write_tokenizer

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.messages import Conversation
from stoker.data.chat.replies import NAME, CallForm
from stoker.generation.chat import ChatPrompter
from stoker.generation.constraints import Grammars
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import Constraint, DecodingOptions
from stoker.models.language import load_language_model
from stoker.runtime.errors import InputError, StokerWarning

NAMES = ["a", "b", "name", 'q"x', "é", "a b", "$ref", ""]
VALUES = [None, True, 0, -3, 1.5, "", "yes", "a\nb", "<|im_end|>", "白", [1], {"a": None}]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    def load(family):
        folder = write_model(tmp_path_factory.mktemp(family), family, context=1024)
        chat = ChatFormat.load(folder)
        return Generator(load_language_model(folder), chat.tokenizer, other_end_ids=chat.end_ids), chat

    return load


def answers(generator, constraint, prompt=None, **options):
    options = DecodingOptions(
        **{"temperature": 3, "num_samples": 4, "max_new_tokens": 120} | options, constraint=constraint
    )
    return list(generator.generate([prompt or Prompt("Hello")], options))


def can_generate(grammars, tokenizer, constraint, text):
    matcher = grammars.matcher(constraint)
    for token in [*tokenizer.encode(text), tokenizer.end_id]:
        if matcher.forbidden()[token]:
            return False
        matcher.consume(token)
    return True


def random_schema(draw, depth=0):
    def some(**keywords):
        return {name: value for name, value in keywords.items() if draw.random() < 0.4}

    def inner():
        return random_schema(draw, depth + 1)

    low = draw.randint(-20, 20)
    match draw.randrange(7 if depth >= 2 else 13):
        case 0:
            return {"type": "integer"} | some(minimum=low, exclusiveMaximum=low + 30, multipleOf=draw.randint(1, 7))
        case 1:
            return {"type": "number"} | some(exclusiveMinimum=low / 4, maximum=low / 4 + draw.choice([0.1, 9]))
        case 2:
            return {"type": "string", "maxLength": draw.randint(2, 6)} | some(minLength=2)
        case 3:
            return {"type": "string", "pattern": draw.choice([r"^[A-C]{2}-\d{1,3}$", "^(x|yz)$", r'^["\\é]{1,2}$'])}
        case 4:
            return {"enum": draw.sample(VALUES, 3)}
        case 5:
            return {"type": draw.sample(["boolean", "null", "integer"], 2)}
        case 6:
            return draw.choice(
                [{"type": "string", "format": "date"}, {"const": draw.choice(VALUES)}, {"$ref": "#/$defs/n"}]
            )
        case 7:
            more = some(minItems=1, prefixItems=[inner()]) | (some(uniqueItems=True) if draw.random() < 0.3 else {})
            return {"type": "array", "items": inner(), "maxItems": 3} | more
        case 8:
            return {draw.choice(["anyOf", "anyOf", "oneOf", "allOf"]): [inner(), inner()]}
        case _:
            names = draw.sample(NAMES, draw.randint(1, 3))
            return {
                "type": "object",
                "properties": {name: inner() for name in names},
                "required": names[: draw.randint(0, 3)],
                "additionalProperties": draw.choice([False, False, False, {"type": "boolean"}]),
            } | (some(minProperties=2, maxProperties=2) if draw.random() < 0.2 else {})


@pytest.mark.filterwarnings("ignore:.*were cut off")
@pytest.mark.parametrize(
    ("family", "seeds"), [("chatml", range(12)), pytest.param("mistral", range(12, 180), marks=pytest.mark.sweep)]
)
def test_no_answer_ends_and_fails_its_schema(chat_model, family, seeds):
    generator, _ = chat_model(family)
    nested = {"type": "array", "items": {"$ref": "#/$defs/n"}, "maxItems": 1}
    ended = 0
    for seed in seeds:
        schema = random_schema(random.Random(seed)) | {"$defs": {"n": nested}}
        try:
            completions = answers(generator, Constraint(schema=schema), seed=seed)
        except InputError as error:
            assert "cannot be enforced" in str(error)
            continue
        for completion in completions:
            if completion.ended:
                ended += 1
                jsonschema.validate(json.loads(completion.text), schema, format_checker=jsonschema.FormatChecker())
    assert ended > 2 * len(seeds)


@pytest.mark.parametrize("family", ["chatml", "gemma", "mistral", "qwen3"])
def test_a_chat_answer_is_one_of_the_choices_without_the_templates_markup(chat_model, family):
    generator, chat = chat_model(family)
    choices = ("two", "two and two", 'say "six"', "</s>")
    prompt = ChatPrompter(chat).prompt(Conversation((user("Hello"),)))
    completions = answers(generator, Constraint(choices=choices), prompt, num_samples=48, temperature=50)
    assert {completion.text for completion in completions} == set(choices)
    assert all(each.ended and each.token_ids[: len(prompt.opening)] == prompt.opening for each in completions)


@pytest.mark.parametrize("trigger", ["<call>", "<|endoftext|>"])
def test_text_is_free_until_a_call_begins(tmp_path, trigger):
    tokenizer = ChatFormat.load(write_tokenizer(tmp_path, "qwen3")).tokenizer.parsing()
    grammars = Grammars(tokenizer, frozenset([tokenizer.end_id]))
    form = CallForm(f"{trigger} {NAME} ", f";{trigger} {NAME} ", ";", None)

    def allows(text, tools=(WEATHER,)):
        return can_generate(grammars, tokenizer, Constraint(tools=tools, call_form=form, allows_text=True), text)

    made = f'{trigger} weather {{"city": "Oslo"}};'
    assert all(map(allows, ["", "a <cal", made, made * 2, f"<think>\nHm</think>\n\nWait. {made}"]))
    assert not any(map(allows, [trigger, made[:-1], made.replace("weather", "other"), made.replace('"Oslo"', "1")]))
    assert allows("<think>a</think>b", ()) and not allows(f"a {made}", ())


def test_rare_wrong_answers_are_ruled_out_too(bpe):
    grammars = Grammars(bpe, frozenset([bpe.end_id]))
    schema = {"properties": {"enum": {"type": "string", "format": "date"}}}
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    days = [
        f"{year}-{day}" for year in ("0000", 1900, 2000, 2023, 2024) for day in ("02-28", "02-29", "04-31", "12-31")
    ]
    for text in [*(json.dumps({"enum": day}) for day in days), '{"\\u0065num": 1}']:
        assert can_generate(grammars, bpe, Constraint(schema=schema), text) == validator.is_valid(json.loads(text))


def test_formats_that_allow_any_string_are_no_reason_to_refuse(bpe):
    schema = {"properties": {"format": {"type": "string", "format": "path"}}}
    grammars = Grammars(bpe, frozenset([bpe.end_id]))
    assert can_generate(grammars, bpe, Constraint(schema=schema), '{"format": "a/b"}')
    assert not can_generate(grammars, bpe, Constraint(schema=schema), '{"format": 1}')


def test_a_character_model_keeps_to_choices_even_where_repeats_are_banned(random_gpt, characters):
    generator = Generator(random_gpt(characters), characters)
    completions = answers(generator, Constraint(choices=("cat cat", "dog dog")), Prompt("a"), no_repeat_ngram_size=1)
    assert {completion.text for completion in completions} <= {"cat cat", "dog dog"}


def test_an_answer_that_is_cut_off_is_said_to_be(chat_model):
    with pytest.warns(StokerWarning, match="4 of 4 constrained answers were cut off"):
        completions = answers(chat_model("chatml")[0], Constraint(choices=("xyzzy",)), max_new_tokens=2)
    assert {completion.finish_reason for completion in completions} == {"length"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"items": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"type": "strin"}, "strin"),
        ({"$ref": "#"}, ""),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"$ref": "#/$defs/0", "$defs": {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(30_000)}}, "parts"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(chat_model, schema, cause):
    with pytest.raises(InputError, match=f"cannot be enforced.*{cause}"):
        answers(chat_model("chatml")[0], Constraint(schema=schema))


def test_a_reference_is_never_fetched(chat_model, tmp_path):
    generator, _ = chat_model("chatml")
    (tmp_path / "other.json").write_text('{"type": "boolean"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for address in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.json", (tmp_path / "other.json").as_uri()):
            for schema in ({"$ref": address}, {"$id": address, "$ref": "b.json"}):
                with pytest.raises(InputError, match="cannot be enforced"):
                    answers(generator, Constraint(schema=schema))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_flags(cli, tmp_path):
    folder, file = write_model(tmp_path / "model"), tmp_path / "schema.json"
    file.write_text('{"enum": [{"a": 1}]}')
    assert json.loads(cli("generate", folder, "--chat", "--prompt", "Hi", "--json-schema", file).out) == {"a": 1}
    assert cli("generate", folder, "--chat", "--prompt", "Hi", "--choices", "x", "--choices", "y").out in ("x\n", "y\n")
    assert "--num-beams 1" in cli("generate", folder, "--choices", "x", "--num-beams", 2, status=2).err
    assert "only one" in cli("generate", folder, "--choices", "x", "--json-schema", file, status=2).err
    assert "--tools" in cli("generate", folder, "--chat", "--prompt", "Hi", "--tools", file, status=2).err
    file.write_text('{"city": "Paris"}')
    assert "no JSON schema" in cli("generate", folder, "--json-schema", file, status=2).err
