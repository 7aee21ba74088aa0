"""What counts as a keyword appearing, and the scores built on it."""

import pytest

from stoker.data.keywords.bleu import corpus_bleu
from stoker.data.keywords.matching import coverage, missing_keywords, spellings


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
