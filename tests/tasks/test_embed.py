import csv
import json
import math
import os
import runpy
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from encoder_samples import catalogue, write_encoder
from safetensors.torch import load_file
from toys import Crash, CrashAt, assert_identical

import stoker
from stoker import InputError
from stoker.cli.serve import ServeSettings
from stoker.data.loader import BatchIndices
from stoker.data.readers import ReadOptions
from stoker.models.encoder.folder import load_encoder
from stoker.models.encoder.model import Encoder
from stoker.registry import open_model
from stoker.tasks.embed import EmbedSettings, scores
from stoker.tasks.embed.batches import GroupingLoader, Pairs
from stoker.tasks.embed.pairs import PairReader, Row, documents_of, key_of, read_splits

ROWS = catalogue()
SCORES = ("ndcg@10", "mrr@10", "recall@1", "recall@10")


def write(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, list(rows[0]), delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return str(path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(write_encoder(tmp_path_factory.mktemp("models") / "e5-small-tiny"))


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    return stoker.embed(
        ROWS[:60], val_data=ROWS[60:], model=base, output_dir=folder, max_steps=60, lr=5e-3, eval_steps=0
    )


@pytest.fixture
def short(base, tmp_path):
    """The last weights of a few steps on triples."""
    triples = [row | {"negatives": [each["document"] for each in ROWS[: n % 6]]} for n, row in enumerate(ROWS)]
    data = write(tmp_path / "triples.jsonl", triples)

    def train(name, **flags):
        flags = {"max_steps": 4, "optimizer": "sgd", "lr": 0.05, "precision": "fp32", "global_batch_size": 12} | flags
        result = stoker.embed(data, model=base, output_dir=tmp_path / name, **flags)
        return load_file(result.final / "model.safetensors")

    return train


@pytest.fixture
def splits(tmp_path):
    def read(rows, name="rows.jsonl", **flags):
        settings = EmbedSettings.from_values({"train_file": [write(tmp_path / name, rows)], "val_fraction": 0} | flags)
        return read_splits(settings, PairReader(settings, ReadOptions.from_settings(settings)))

    return read


def test_tuning_helps_and_the_closing_scores_are_those_of_evaluate(tuned):
    assert tuned.scores["ndcg@10"] > tuned.scores_before["ndcg@10"] + 20
    assert tuned.scores["intervals"]["gain@10"][0] > 0
    evaluated = stoker.evaluate(tuned.best, ROWS[60:])
    for name in (*SCORES, "bm25_ndcg@10"):
        assert evaluated[name] == pytest.approx(tuned.scores[name])
        assert evaluated["intervals"][name] == pytest.approx(tuned.scores["intervals"][name])
    page = stoker.report(tuned.path).read_text(encoding="utf-8")
    assert "Queries that gained" in page and "BM25" in page


def test_sentence_transformers_gives_the_same_vectors_and_scores(tuned, tmp_path, monkeypatch):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    model = library.SentenceTransformer(str(stoker.export(tuned.path, tmp_path / "model")), device="cpu")
    texts = [row["query"] for row in ROWS]
    for flags, prefix in (({}, "passage: "), ({"query_field": "query"}, "query: ")):
        found = [row["prediction"] for row in stoker.predict(tuned.best, texts, **flags)]
        np.testing.assert_allclose(found, model.encode([prefix + text for text in texts]), atol=1e-5)

    monkeypatch.setattr(scores, "_DOCUMENTS_AT_ONCE", 7)
    monkeypatch.setattr(scores, "_QUERIES_AT_ONCE", 3)
    rows = [*ROWS[60:], {"query": ROWS[60]["query"], "document": ROWS[0]["document"]}]
    corpus = {row["document"]: row["document"] for row in ROWS}
    right = {row["query"]: {each["document"] for each in rows if each["query"] == row["query"]} for row in rows}
    evaluator = InformationRetrievalEvaluator({query: query for query in right}, corpus, right, write_csv=False)
    expected = evaluator(model)
    found = stoker.evaluate(
        tuned.best, rows, corpus=write(tmp_path / "corpus.csv", [{"text": text} for text in corpus])
    )
    assert (found["count"], found["documents"]) == (20, 80)
    assert [found[name] for name in SCORES] == pytest.approx([100 * expected[f"cosine_{name}"] for name in SCORES])


def test_predict_searches_a_corpus_as_sentence_transformers_does(cli, tuned, tmp_path, monkeypatch):
    library = pytest.importorskip("sentence_transformers")
    monkeypatch.setattr(scores, "_DOCUMENTS_AT_ONCE", 7)
    monkeypatch.setattr(scores, "_QUERIES_AT_ONCE", 3)
    model = library.SentenceTransformer(str(tuned.best), device="cpu")
    queries, documents = [row["query"] for row in ROWS[60:65]], [row["document"] for row in ROWS]
    cosines, places = model.similarity(model.encode_query(queries), model.encode_document(documents)).topk(3)
    faq = write(tmp_path / "faq.csv", [row | {"answer": "unused"} for row in ROWS + ROWS])

    found = stoker.predict(tuned.best, queries, corpus=faq, top_k=3)
    assert [(row["prompt"], row["rank"]) for row in found] == [(query, n) for query in queries for n in (1, 2, 3)]
    assert [row["prediction"] for row in found] == [documents[place] for place in places.flatten()]
    np.testing.assert_allclose([row["similarity"] for row in found], cosines.flatten(), atol=1e-5)
    assert len(stoker.predict(tuned.best, queries, corpus=documents[:2], top_k=3)) == 2 * len(queries)

    asked = write(tmp_path / "asked.csv", [{"id": 1, "question": queries[0]}, {"id": 2, "question": ""}])
    first, blank = csv.DictReader(cli("predict", tuned.best, asked, "--corpus", faq).out.splitlines())
    assert list(first) == ["id", "question", "prediction", "similarity", "found_query", "found_answer"]
    assert (first["found_query"], blank["found_query"]) == (ROWS[places[0, 0]]["query"], "")
    [same] = stoker.predict(tuned.best, queries[:1], corpus=faq, document_field="query")
    assert same["found_document"] == next(row["document"] for row in ROWS if row["query"] == same["prediction"])
    assert (first["prediction"], blank["prediction"], blank["similarity"]) == (found[0]["prediction"], "", "")
    for flags, message in [({"top_k": 2}, "Give a corpus"), ({"corpus": faq, "document_field": "body"}, "no field")]:
        with pytest.raises(InputError, match=message):
            stoker.predict(tuned.best, queries, **flags)


def test_an_export_of_an_untuned_e5_declares_its_prefixes(base, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(str(stoker.export(base, tmp_path / "model")), device="cpu")
    [row] = stoker.predict(base, ["red lamp"], query_field="query")
    assert model.prompts["query"] == "query: "
    np.testing.assert_allclose(model.encode_query("red lamp"), row["prediction"], atol=1e-5)


def test_a_server_gives_the_vectors_of_predict(tuned):
    [served], _ = open_model(ServeSettings.from_values({"model": str(tuned.best)})).embed(["red lamp"], "document")
    assert served.tolist() == pytest.approx(stoker.predict(tuned.best, ["red lamp"])[0]["prediction"], abs=1e-6)


def test_bm25_finds_by_words_and_finds_nothing_without_them():
    texts = [("red lamp", "a lamp"), ("沙发", "大的沙发"), ("sofa", "a couch"), ("?", "a bed")]
    rows = [Row(query, [document], [], "") for query, document in texts]
    found = scores.bm25_scores(rows, documents_of(rows))
    assert found["bm25_recall@1"] == found["bm25_recall@10"] == 50


def test_where_tuning_does_not_help_best_is_the_start(cli, tuned, tmp_path):
    wrong = [row | {"document": other["document"]} for row, other in pairwise(ROWS[:60])]
    data = write(tmp_path / "wrong.csv", wrong), "--val-file", write(tmp_path / "val.csv", ROWS[60:])
    said = cli("embed", *data, "--model", tuned.path, "--output-dir", tmp_path / "run", "--epochs", 3, "--lr", 0.02).err
    assert "best/ is the model that it began with" in said
    assert_identical(*(load_file(run / "best" / "model.safetensors") for run in (tmp_path / "run", tuned.path)))


def test_a_gain_that_may_be_chance_does_not_make_best(base, tmp_path, monkeypatch):
    by_query = iter([[50.0] * 4, [100.0, 10.0, 50.0, 50.0], [50.0] * 4])

    def search(*_):
        return scores.Search({"ndcg@10": np.array(next(by_query))}, [""] * 4, 4)

    monkeypatch.setattr("stoker.tasks.embed.task.search", search)
    result = stoker.embed(ROWS[:8], val_data=ROWS[8:12], model=base, output_dir=tmp_path, epochs=1)
    assert json.loads((result.path / "summary.json").read_text())["best_evaluation"]["step"] == 0


def test_the_loss_is_infonce_in_which_repeats_are_no_negatives(base):
    rows = [Row("red", ["a", "b"], ["c"], ""), Row("blue", ["A."], [], ""), Row("c", ["d"], [], "")]
    pairs = Pairs(rows, load_encoder(Path(base)).reader, 3)
    _, numbers = pairs.fetch(BatchIndices(np.arange(4), np.arange(4)))
    table = torch.randn(len(pairs.texts), 5, generator=torch.Generator().manual_seed(0)) / 4
    red, blue, c_as_query, a, b, c, d = table

    def loss(query, *documents):
        return -(20 * torch.stack(documents) @ query).log_softmax(0)[0]

    expected = loss(red, a, c, d) + loss(red, b, c, d) + loss(blue, a, b, c, d) + loss(c_as_query, d, a, b)
    torch.testing.assert_close(pairs.loss(table[numbers], numbers), expected / 4)


def test_mining_puts_similar_pairs_together_and_takes_each_once(base):
    rows = [Row(f"{'red lamp' if n % 2 else 'blue bed'} {n}", [f"a {n}"], [], "") for n in range(64)]
    encoder = load_encoder(Path(base))
    words = torch.eye(encoder.config.vocab_size)
    words[encoder.reader.tokenizer.convert_tokens_to_ids(["red", "blue"])] *= 20
    loader = GroupingLoader(Pairs(rows, encoder.reader, 0), words, 32)
    assert sorted(loader.order(0)) == list(range(64))
    assert set((loader.order(0) % 2).reshape(4, 16).sum(1)) == {0, 16}
    assert list(loader.order(0)) != list(loader.order(1))


def test_micro_batches_change_nothing_and_one_takes_one_pass(short, monkeypatch):
    passes = []
    forward = Encoder.features
    monkeypatch.setattr(Encoder, "features", lambda self, ids: passes.append(ids.shape[:-1]) or forward(self, ids))
    whole = short("whole", batch_size=12, max_steps=5)
    in_five_steps = passes.count((12, 5))
    passes.clear()
    whole = short("shorter", batch_size=12)
    assert in_five_steps - passes.count((12, 5)) == 1
    torch.testing.assert_close(short("split", batch_size=5), whole, atol=1e-5, rtol=1e-4)


def test_a_stopped_run_resumes_bit_for_bit_without_its_files(short, base, tmp_path):
    flags = {"optimizer": "adamw", "lr": 1e-3, "precision": "auto", "save_steps": 2, "max_steps": 8}
    whole = short("whole", **flags)
    with pytest.raises(Crash):
        short("cut", callbacks=[CrashAt(3)], **flags)
    (tmp_path / "triples.jsonl").unlink()
    shutil.move(base, tmp_path / "gone")
    try:
        result = stoker.embed(output_dir=tmp_path / "cut")
    finally:
        shutil.move(tmp_path / "gone", base)
    assert_identical(load_file(result.final / "model.safetensors"), whole)
    assert result.scores == stoker.RunResult.read(tmp_path / "whole").scores
    for name in ("whole", "cut"):  # best/ is picked among the same evaluations.
        assert "Evaluation after step 6" in (tmp_path / name / "log.txt").read_text(encoding="utf-8")


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_two_ranks_equal_one(short, monkeypatch, backend):
    monkeypatch.setenv("PYTHONPATH", str(Path(stoker.__file__).parents[1]), prepend=os.pathsep)
    torch.testing.assert_close(short("two", nproc=2, backend=backend), short("one"), atol=1e-5, rtol=1e-4)


def test_no_text_lies_on_both_sides_of_the_split(splits):
    rows = [row | {"negative": other["document"]} for row, other in zip(ROWS, ROWS[::-1], strict=True)]
    rows += [{"query": row["query"].upper() + "?", "document": f"more {n}"} for n, row in enumerate(ROWS[:30])]
    rows += [{"query": f"other {n}", "document": f" {row['document']}"} for n, row in enumerate(ROWS[20:60])]
    found = splits(rows, val_fraction=0.3)
    train, val = (
        {*map(key_of, documents_of(part)), *(key_of(row.query) for row in part)} for part in (found.train, found.val)
    )
    assert not train & val
    assert len(found.train + found.val) == 120 and 36 <= len(found.val) < 40


def test_a_validation_file_keeps_its_texts_unless_it_asks_anew_about_the_same_documents(splits, tmp_path):
    shared = [ROWS[0], {"query": "new", "document": ROWS[1]["document"]}, *ROWS[70:]]
    assert len(splits(ROWS[:70], val_file=[write(tmp_path / "a.csv", shared)]).train) == 68
    anew = [row | {"query": f"a {row['query']}"} for row in ROWS[:10]]
    assert len(splits(ROWS[:70], val_file=[write(tmp_path / "b.csv", anew)]).train) == 70


@pytest.mark.parametrize(
    ("name", "row", "documents", "negatives"),
    [
        ("faq.csv", {"id": 1, "Question": "q", "Answer": "d", "category": "billing"}, ["d"], []),
        ("any.csv", {"what we say": "a longer text", "what they ask": "q"}, ["a longer text"], []),
        ("rows.csv", {"anchor": "q", "positive": "d", "negative_1": "m", "negative_2": "n"}, ["d"], ["m", "n"]),
        ("pandas.csv", {"query": "q", "pos": ["d", "e"], "neg": ["m", "n"]}, ["d", "e"], ["m", "n"]),
        ("titled.jsonl", {"query": "q", "title": "T", "text": "d"}, ["T d"], []),
        ("records.jsonl", {"query": "q", "document": {"title": "d", "size": 2}}, ['{"title": "d", "size": 2}'], []),
        ("camel.csv", {"questionText": "q", "wrongAnswer": "n", "answerText": "d"}, ["d"], ["n"]),
        ("targets.csv", {"source": "q", "target": "a longer text"}, ["a longer text"], []),
        (
            "notes.csv",
            {"question": "q", "answer": "longer " * 8, "notes": "We must check this one day."},
            ["longer " * 8],
            [],
        ),
        ("listed.csv", {"query": "q", "docs": ["n", "d", "e"], "labels": [0, 1, 1]}, ["d", "e"], ["n"]),
        ("pairs.csv", {"question1": "q", "question2": "d", "is_duplicate": 1}, ["d"], []),
        (
            "passages.jsonl",
            {"query_id": 3, "query": "q", "positive_passages": [{"docid": 1, "title": "T", "text": "d"}]}
            | {"negative_passages": [{"docid": 2, "title": "", "text": "n"}], "neg_scores": [0.5]},
            ["T d"],
            ["n"],
        ),
    ],
)
def test_columns_are_found(splits, name, row, documents, negatives):
    other = json.loads(json.dumps(row).replace('"q"', '"r"').replace('"d"', '"f"').replace("longer", "further"))
    first = splits([row, other], name).train[0]
    assert (first.query, first.documents, first.negatives) == ("q", documents, negatives)


def test_rows_that_score_low_give_negatives(splits):
    rows = [{"query": "q", "document": text, "score": score} for text, score in (("a", 4.5), ("b", 0.5), ("c", 3))]
    with pytest.raises(InputError, match="--min-score"):
        splits(rows)
    labelled = [{"query": "q", "document": row["document"], "label": int(row["score"] >= 3)} for row in rows]
    for [row] in (splits(rows, min_score=3).train, splits(labelled).train):
        assert (row.documents, row.negatives) == (["a", "c"], ["b"])


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("similar", (1, 0, 1, "")),
        ("passt", ("yes", "no", "yes", "")),
        ("label", ("exact", "irrelevant", "exact", "partly")),
    ],
)
def test_wrong_documents_are_never_trained_on_as_right(splits, name, verdicts):
    rows = [{"query": "q", "document": text, name: verdict} for text, verdict in zip("abcd", verdicts, strict=True)]
    [row] = splits(rows, "rows.csv").train
    assert (row.documents, row.negatives) == (["a", "c"], ["b"])


def test_a_flag_that_says_nothing_of_the_pair_is_no_verdict(splits):
    assert len(splits([row | {"published": number % 2} for number, row in enumerate(ROWS)]).train) == len(ROWS)


def test_judgements_name_queries_and_documents_by_id(base, tmp_path):
    corpus = [{"_id": f"d{n}", "title": "rug", "text": row["document"]} for n, row in enumerate(ROWS)]
    queries = [{"_id": n, "text": row["query"]} for n, row in enumerate(ROWS)]
    judged = write(tmp_path / "qrels.tsv", [{"query-id": n, "corpus-id": f"d{n}", "score": n % 3} for n in range(9)])
    files = {"corpus": write(tmp_path / "corpus.jsonl", corpus), "queries": write(tmp_path / "queries.jsonl", queries)}
    by_id = stoker.evaluate(base, judged, **files)
    assert (by_id["count"], by_id["documents"]) == (6, 80)
    assert by_id == stoker.evaluate(base, [ROWS[n] for n in range(9) if n % 3], corpus=files["corpus"])
    with pytest.raises(InputError, match="--corpus"):
        stoker.evaluate(base, judged, queries=files["queries"])
    with pytest.raises(InputError, match="no text for 4 of the ids"):
        stoker.evaluate(base, judged, **files | {"corpus": write(tmp_path / "part.jsonl", corpus[:5])})


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"text": row["query"]} for row in ROWS], (), "a row needs a query and its document"),
        ([row | {"context": "More about it."} for row in ROWS], (), "could each hold"),
        ([row | {"document": "same"} for row in ROWS], (), "only one distinct document"),
        ([row | {"document": " "} for row in ROWS], (), "No row of"),
        (ROWS, ("--query-field", "querry"), "Did you mean"),
        (ROWS, ("--batch-size", 1), "no negatives"),
        (ROWS, ("--block-size", 100), "reads up to 40 tokens"),
    ],
)
def test_bad_input_is_refused(cli, base, tmp_path, rows, flags, message):
    data = write(tmp_path / "rows.csv", rows)
    assert message in cli("embed", data, "--model", base, "--output-dir", tmp_path / "run", *flags, status=2).err


def test_pairs_without_a_header_are_told_which_to_add(cli, base, tmp_path):
    (data := tmp_path / "pairs.tsv").write_text("Where is it?\tIt is on its way.\nIs it red?\tNo, it is blue.\n")
    for command in (("embed", data, "--output-dir", tmp_path / "run"), ("evaluate", base, data)):
        assert "such as: query<tab>document." in cli(*command, status=2).err


def test_a_handful_of_rows_train_without_validation(cli, base, tmp_path):
    said = cli("embed", write(tmp_path / "few.csv", ROWS[:4]), "--model", base, "--output-dir", tmp_path / "run").err
    assert "Too few documents" in said and (tmp_path / "run" / "best" / "modules.json").exists()


def test_predict_writes_vectors_to_parquet(cli, tuned, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.exporting.parquet._ROWS_AT_ONCE", 2)
    rows = [{"id": 1, "text": "red"}, {"id": 2, "text": ""}, {"id": "x", "text": "bed", "size": 1.5}]
    arguments = "predict", tuned.path, write(tmp_path / "texts.jsonl", rows), "--output", tmp_path / "vectors.parquet"
    cli(*arguments)
    table = pyarrow.parquet.read_table(tmp_path / "vectors.parquet")
    assert table.drop_columns("prediction").to_pydict() == {
        "id": ["1", "2", "x"],
        "text": ["red", "", "bed"],
        "size": [None, None, 1.5],
    }
    first, blank, _ = table["prediction"].to_pylist()
    assert table["prediction"].type.value_type == pyarrow.float32() and blank is None
    assert first == pytest.approx(stoker.predict(tuned.path, ["red"])[0]["prediction"], abs=1e-6)
    assert math.hypot(*first) == pytest.approx(1)
    cli(*arguments, status=2)
    (tmp_path / "lines.txt").write_text("red\nbed\n")
    printed = next(csv.DictReader(cli("predict", tuned.path, tmp_path / "lines.txt").out.splitlines()))
    assert json.loads(printed["prediction"]) == pytest.approx(first, abs=1e-6)


@pytest.mark.sweep
def test_onnx_gives_the_same_vectors_from_its_own_metadata(tuned, tmp_path):
    from tokenizers import Tokenizer

    session = pytest.importorskip("onnxruntime").InferenceSession(stoker.export(tuned.path, tmp_path / "model.onnx"))
    metadata = session.get_modelmeta().custom_metadata_map
    texts = ["red lamp", "a blue bed " * 30]
    encoded = Tokenizer.from_str(metadata["tokenizer"]).encode_batch(
        [metadata["document_prompt"] + text for text in texts]
    )
    inputs = {"input_ids": [each.ids for each in encoded], "attention_mask": [each.attention_mask for each in encoded]}
    [found] = session.run(["sentence_embedding"], inputs)
    np.testing.assert_allclose(found, [row["prediction"] for row in stoker.predict(tuned.path, texts)], atol=1e-5)


def test_the_plain_loop_learns(base, tmp_path):
    rows = [{"question": row["query"], "answer": row["document"]} for row in ROWS[:16]]
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "plain_loops" / "embed.py"))["train"]
    losses = train(write(tmp_path / "faq.csv", rows), base, steps=12, learning_rate=3e-3)
    assert losses[-1] < 0.8 * losses[0]
