"""Reading, extracting, splitting and batching passages with keywords."""

import csv

import numpy as np
import pytest

from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.data.readers import ReadOptions
from stoker.data.tokenizer import build_tokenizer
from stoker.generation.keywords.matching import missing_keywords
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.runtime.errors import InputError
from stoker.tasks.keywords.dataset import KeywordDataset, LengthGroupedLoader
from stoker.tasks.keywords.extraction import extract_keywords
from stoker.tasks.keywords.rows import KeywordRow, by_keyword_set, read_rows, split_keywords, split_rows


def batch_indices(*indices, start=0):
    return BatchIndices(np.array(indices), np.arange(start, start + len(indices)))


def shown(tokenizer, batch, row=0):
    """A row's prompt and its targets, as text."""
    labels = batch["shift_labels"][row]
    first = int((labels != -100).nonzero()[0])
    parts = batch["input_ids"][row, : first + 1], labels[labels != -100]
    return tuple(tokenizer.decode(part, show_special=True).replace("<|endoftext|>", "¶") for part in parts)


@pytest.mark.parametrize(
    "value",
    [
        ["cat", " red  door", "Cat", "", None],
        "cat, red door",
        "cat;red door;",
        "cat, red door.",
        "cat，red door",
        "cat； red door",
        "cat、red door",
        '["cat", "red door"]',
        "['cat', 'red door']",
        "['cat' 'red door']",
    ],
)
def test_every_way_to_list_keywords_gives_the_same_ones(value):
    assert split_keywords(value) == ("cat", "red door")


def test_a_list_item_or_a_number_is_not_split_at_its_comma():
    assert split_keywords(["Paris, Texas", 1984]) == ("Paris, Texas", "1984")
    assert split_keywords("1,000 miles,2019,2020, U.S.") == ("1,000 miles", "2019", "2020", "U.S.")
    assert split_keywords("4,5 kg, 3,14159, -20°C") == ("4,5 kg", "3,14159", "-20°C")


def test_keywords_that_differ_in_a_case_that_matters_are_two():
    assert split_keywords("US, us, Us, 5 mW, 5 MW") == ("US", "us", "5 mW", "5 MW")


def test_a_table_reads_like_json_lines(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="", encoding="gbk") as file:
        csv.writer(file).writerows([["id", "Keywords", "copy"], [1, "白色，上衣", "简约的白色上衣。"]])
    [row] = read_rows([str(tmp_path / "rows.csv")], ReadOptions("gbk"))
    assert (row.keywords, row.text) == (("白色", "上衣"), "简约的白色上衣。")


@pytest.mark.parametrize(
    ("rows", "field", "message"),
    [
        ([{"keywords": "a", "text": "a"}, {"keywords": {"a": 1}, "text": "a"}], None, "line 2: .* is not a keyword"),
        ([{"tags": "a", "text": "a"}], "tag", "Did you mean tags"),
        ([{"keywords": "a", "text": " "}], None, "holds no passage"),
    ],
)
def test_bad_rows_are_named(tmp_path, write_rows, rows, field, message):
    with pytest.raises(InputError, match=message):
        read_rows([str(write_rows(tmp_path / "rows.jsonl", rows))], keywords_field=field)


def test_keywords_that_their_passages_lack_are_refused_only_if_commas_are_missing(tmp_path, write_rows):
    path = tmp_path / "rows.jsonl"
    with pytest.raises(InputError, match=r"line 1: .*\['dog park'\].*commas"):
        read_rows([str(write_rows(path, [{"keywords": "dog park", "text": "A dog is in the park."}]))])
    assert read_rows([str(write_rows(path, [{"keywords": "pet care", "text": "A dog is in the park."}]))])


def test_only_passages_without_keywords_get_them_extracted(tmp_path, write_rows):
    rows = [
        {"keywords": ["mine"], "text": "It is in the mine of a hill."},
        {"text": "It is in the Harbour of a quiet town."},
        {"keywords": "", "text": "It is in the garden of a large house."},
    ]
    found = [set(row.keywords) for row in read_rows([str(write_rows(tmp_path / "rows.jsonl", rows))])]
    assert found == [{"mine"}, {"Harbour", "quiet", "town"}, {"garden", "large", "house"}]


def test_prices_and_model_names_are_extracted_whole():
    found = extract_keywords(["It is the RTX-4090, at €49.99 or -20°C in 1.7 s.", "It is the one at 1.7 or in s."])
    assert set(found[0]) == {"RTX-4090", "€49.99", "-20°C"}


def test_chinese_keywords_are_words():
    found = extract_keywords(["我们在北京的大学学习。", "我们在上海的公园散步。", "我们在广州的餐厅吃饭。"])
    assert set(found[1]) == {"上海", "公园", "散步"}


def test_no_keyword_set_is_on_both_sides_of_the_split():
    rows = [KeywordRow((f"a{n % 50}", "B") if n % 3 else ("b", f"A{n % 50}"), f"text {n}") for n in range(400)]
    train, val = split_rows(rows, 0.2)
    assert (len(train), len(val)) == (320, 80)
    assert not by_keyword_set(train).keys() & by_keyword_set(val).keys()
    assert set(split_rows(rows[::-1], 0.2)[1]) == set(val)
    assert split_rows(rows, 0) == (rows, [])


def test_targets_are_the_passage_and_its_end_token_but_not_the_padding(characters):
    rows = [KeywordRow(("cat", "red door"), "The cat"), KeywordRow(("dog",), "a")]
    batch = KeywordDataset(rows, characters, PromptFormat(), 64).fetch(batch_indices(0, 1))
    assert shown(characters, batch, 0) == ("¶ cat, red door =", " The cat¶")
    assert shown(characters, batch, 1) == ("¶ dog =", " a¶")
    assert batch["attention_mask"].sum(1).tolist() == [25, 9]


def test_keyword_order_changes_between_passes_and_not_with_the_batch(characters):
    rows = [KeywordRow(("cat", "dog", "door"), "cat dog door"), KeywordRow(tuple("abcdefg"), "a")]
    examples = KeywordDataset(rows, characters, PromptFormat(), 64, shuffle_keywords=True)
    alone = [shown(characters, examples.fetch(batch_indices(0, start=start)))[0] for start in range(40)]
    assert len(set(alone)) == 6
    assert alone == [shown(characters, examples.fetch(batch_indices(0, 1, start=start)))[0] for start in range(40)]


def test_borrowed_keywords_are_other_rows_keywords_that_the_passage_holds(characters):
    rows = [KeywordRow(("cat",), "The cat sat by dogs and a door")] * 12 + [KeywordRow(("dog", "door", "far"), "a")]
    examples = KeywordDataset(rows, characters, PromptFormat(), 64, shuffle_keywords=True, extra_keywords=2)
    batch = examples.fetch(batch_indices(*range(12)))
    sets = {frozenset(split_keywords(shown(characters, batch, row)[0].strip("¶="))) for row in range(12)}
    assert {frozenset(["cat"]), frozenset(["cat", "dog", "door"])} <= sets
    assert all({"cat"} <= keywords <= {"cat", "dog", "door"} for keywords in sets)


def test_a_word_in_another_case_that_matters_is_not_borrowed():
    rows = [KeywordRow(("cat",), "cat, us, 1.7")] * 12 + [KeywordRow(("US", "7"), "US 7")]
    tokenizer = build_tokenizer("char", lambda: ["cat, us, 1.7 US ="])
    batch = KeywordDataset(rows, tokenizer, PromptFormat(), 64, shuffle_keywords=True, extra_keywords=2).fetch(
        batch_indices(*range(12))
    )
    assert {shown(tokenizer, batch, row)[0] for row in range(12)} == {"¶ cat ="}


@pytest.mark.parametrize(
    ("keywords", "text", "expected"),
    [
        (("cat",), "The cat sat by a red door, far", ("¶ cat =", " The cat sat by a ")),
        (("cat", "far"), "The cat sat by a red door, far", ("¶ cat =", " The cat sat ")),
        (("a", "b", "c", "d", "e", "f", "g"), "a b c d e", ("¶ a, b, c, d =", " a b c d e¶")),
        (("category" * 9,), "a cat", ("¶ =", " a cat¶")),
    ],
)
def test_a_long_row_is_cut_and_counted_and_keeps_targets(characters, keywords, text, expected):
    examples = KeywordDataset([KeywordRow(keywords, text), KeywordRow(("a",), "a")], characters, PromptFormat(), 24)
    batch = examples.fetch(batch_indices(0, 1))
    assert shown(characters, batch) == expected
    assert batch["input_ids"].shape[1] <= 24
    assert examples.cut == 1


def test_updates_hold_similar_lengths_and_every_row_once_at_any_micro_batch_size(characters):
    rows = [KeywordRow(("a",), "a" * int(size)) for size in np.random.default_rng(0).integers(1, 100, 403)]
    examples = KeywordDataset(rows, characters, PromptFormat(), 128)

    def padding(loader):
        masks = [batch["attention_mask"] for batch in loader]
        return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)

    grouped = LengthGroupedLoader(examples, 8, shuffle=True)
    assert padding(grouped) < 0.03 < 0.3 < padding(SeekableLoader(examples, 8, shuffle=True))
    assert sorted(grouped.order(0)) == list(range(403))
    assert grouped.order(0).tolist() != grouped.order(1).tolist()
    assert grouped.order(0).tolist() == LengthGroupedLoader(examples, 2, global_batch_size=8).order(0).tolist()
    assert abs(np.corrcoef(np.arange(403), examples.lengths[grouped.order(0)])[0, 1]) < 0.4


def test_format_uses_marks_that_the_tokenizer_has_and_survives_saving(tmp_path):
    form = PromptFormat.for_tokenizer(build_tokenizer("char", lambda: ["白日依山盡，黃河入海流。\n"]), spaced=False)
    assert (form.space, form.separator, form.closer) == ("", "，", "\n")
    form.save(tmp_path)
    assert PromptFormat.load(tmp_path) == form


@pytest.mark.parametrize(
    ("content", "message"), [('{"format_version": 2}', "Upgrade"), ('{"format_version": 1}', "space")]
)
def test_a_newer_or_damaged_format_is_refused(tmp_path, content, message):
    (tmp_path / "keywords.json").write_text(content)
    with pytest.raises(InputError, match=message):
        PromptFormat.load(tmp_path)


def test_keywords_extracted_from_real_poems_are_in_them(shared_data, tmp_path):
    lines = (shared_data / "tang_poems_zh.jsonl").read_text(encoding="utf-8").splitlines()[:200]
    (tmp_path / "poems.jsonl").write_text("\n".join(lines), encoding="utf-8")
    rows = read_rows([str(tmp_path / "poems.jsonl")])
    assert all(row.keywords and not missing_keywords(row.keywords, row.text) for row in rows)
