"""What counts as a keyword appearing, and the scores built on it."""

import pytest
from hypothesis import given, settings, strategies as st

from stoker.generation.keywords.matching import coverage, missing_keywords, spellings, split_words
from stoker.tasks.keywords.scores import corpus_bleu


def test_an_inflected_form_counts_and_a_fragment_of_another_word_does_not():
    assert missing_keywords(["cat", "red door"], "a category of red doors") == ["cat"]
    assert coverage([["cat", "red door"]], ["a category of red doors"]) == 50


@pytest.mark.parametrize(
    ("keyword", "text"),
    [
        *[("run", "She ran."), ("run", "Running late"), ("stand", "he stood"), ("child", "two children")],
        *[("children", "a child"), ("giraffes", "a giraffe"), ("carry", "it carries"), ("carry", "carried")],
        *[("dance", "dancing"), ("tie", "tying"), ("ski", "skiing"), ("bus", "buses"), ("woman", "women")],
        *[("travel", "travelled"), ("travel", "traveled"), ("be", "being"), ("see", "seeing"), ("agree", "agreed")],
        *[("dog", "the DOG's bowl"), ("t-shirt", "two T shirts"), ("pick up", "picked\nup"), ("C++", "in c++.")],
        *[("café", "cafe\u0301"), ("50%", "up 50%"), ("кошка", "Кошка спит"), ("polo", "白色polo衫")],
        *[("白色", "简约白色上衣"), ("v领", "这款Ｖ领上衣"), ("裙", "连衣裙")],
    ],
)
def test_the_same_word_is_found(keyword, text):
    assert not missing_keywords([keyword], text)


@pytest.mark.parametrize(
    ("keyword", "text"),
    [
        *[("cat", "a bobcat"), ("organ", "an organization"), ("universe", "university"), ("car", "caring")],
        *[("hop", "hoping"), ("see", "a seed"), ("news", "something new"), ("surf", "a surfer"), ("a", "as")],
        *[("ground", "grind it"), ("red door", "the door is red"), ("red door", "red. Door"), ("C++", "in c")],
        *[("caf", "café"), ("5", "50"), ("a.b", "axb"), ("कम", "कमी"), ("白色", "白的色"), ("cat", "")],
    ],
)
def test_another_word_is_not_taken_for_it(keyword, text):
    assert missing_keywords([keyword], text) == [keyword]


@pytest.mark.parametrize(
    ("keyword", "has_it", "lacks_it"),
    [
        ("7 L", "It holds 7 L.", "1.7 L for €49.99"),
        ("€49", "Now €49, was €59", "1.7 L for €49.99"),
        ("500 W", "a 500-W motor", "2,500 W"),
        ("500 W", "in 2020, 500\N{NO-BREAK SPACE}W", "2\N{NARROW NO-BREAK SPACE}500 W"),
        ("US", "the US's coast", "us"),
        ("TV", "two TVs", "tv"),
        ("$5", "costs $5/kg", "costs$5"),
        ("$5", "($5)", "-$5 and $5.50"),
        ("5", "5.", "$5, 5%, .5, 1/5, 5:30 and 5_a"),
        ("20°C", "at 20℃", "at \N{MINUS SIGN}20°C"),
        ("-20°C", "to \N{MINUS SIGN}20°C", "10-20°C"),
        ("5 mW", "5 mW", "5 MW"),
        ("5 m", "5 m long", "5 m², 5 ms, 5 M or 5 m/s"),
        ("10", "10 × 2", "10²"),
        ("50%", "50%-off", "50%off or 0.50%"),
        ("C", "C, too", "C++ and C#"),
        ("USB", "USB+HDMI", "USB3"),
        (".NET", "on .NET", "ASP.NET"),
        ("GPT-4", "GPT 4.", "GPT-4o or GPT-4.5"),
        ("AT", "AT home", "AT&T"),
        ("can", "a can's lid", "I can’t"),
        ("eau", "l'eau", "beau"),
        ("Nike", "Nike™ shoes", "Niken"),
        ("5元", "只要５元", "15元或2.5元"),
        ("200", "长100，200宽", "长100,200宽"),
        ("v领", "深V领", "uv领"),
        ("$5", "售价$5起", "售价$50起"),
    ],
)
def test_numbers_signs_units_and_case_are_part_of_a_word(keyword, has_it, lacks_it):
    assert missing_keywords([keyword], has_it) == []
    assert missing_keywords([keyword], lacks_it) == [keyword]


def test_extraction_sees_the_words_that_scoring_does():
    assert split_words("GPT-4.5, €49.99 (-20°C); C++ isn’t 白色") == [
        "GPT-4.5",
        "€49.99",
        "-20°C",
        "C++",
        "isn't",
        "白色",
    ]


@settings(max_examples=300)
@given(st.text("aBt15 .,-+#'/&$%°²™，５白ー\N{NO-BREAK SPACE}", max_size=12))
def test_any_word_that_is_extracted_appears_in_its_text(text):
    assert missing_keywords(split_words(text), text) == []


@pytest.mark.parametrize("keyword", ["throw", "red door", "iPhone", "New York", "C++", "白色", "TV"])
def test_every_spelling_offered_to_the_search_counts_as_the_keyword(keyword):
    forms = spellings(keyword)
    assert forms[0] == keyword
    assert not [form for form in forms if missing_keywords([keyword], form)]


def test_coverage_is_over_keywords_and_not_a_mean_of_rows():
    assert coverage([["a"], ["b", "c", "d"]], ["a", "x"]) == 25


def test_bleu_uses_every_reference_however_many_a_set_has():
    references = [["something else entirely", "the cat sat on the mat"], ["a dog ran in the park"]]
    assert corpus_bleu(["the cat sat on the mat", "a dog ran in the park"], references)[0] == pytest.approx(100)


def test_an_absent_reference_does_not_lift_the_penalty_for_short_text():
    references = [["a b c d", "e f g h"], ["a b c d e f g h i j k l"]]
    # Every n-gram is right; 8 words stand against 4 + 12.
    assert corpus_bleu(["a b c d", "a b c d"], references)[0] == pytest.approx(100 * 2.718281828 ** (1 - 16 / 8))


def test_chinese_bleu_counts_characters():
    score, signature = corpus_bleu(["简约的白色上衣"], [["简约的白色外套"]])
    assert score == pytest.approx(100 * (5 / 7 * 4 / 6 * 3 / 5 * 2 / 4) ** 0.25)
    assert "tok:zh" in signature
