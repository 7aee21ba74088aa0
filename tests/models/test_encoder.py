import csv
import json
import shutil

import numpy as np
import pytest
import torch
from encoder_samples import write_encoder

from stoker import InputError
from stoker.backends.blocks import recompute_blocks
from stoker.models.encoder.defaults import default_encoder, is_english
from stoker.models.encoder.folder import describe_encoder, finish_encoder_copy, load_encoder
from stoker.models.encoder.model import POOLINGS
from stoker.models.encoder.tokens import PADDING, without_tokens
from stoker.models.encoder.unpadded import UnpaddedBert, attend_padded, attend_within
from stoker.runtime.weights import read_weights, write_weights

TEXTS = ["red lamp", "", "a green chair and a blue table " * 9, "bed [PAD] desk", "Sofa"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"))


def vectors(encoder, texts=TEXTS, role=None):
    return encoder.encode(encoder.reader.tokenize(texts, role))


def saved(encoder, folder):
    folder.mkdir()
    write_weights(encoder.state_dict(), folder / "model.safetensors")
    describe_encoder(encoder, folder)
    return folder


def stock(folder):
    return pytest.importorskip("sentence_transformers").SentenceTransformer(str(folder), device="cpu")


def gradients(encoder, precision=None):
    encoder.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
        output = encoder.train()(encoder.reader.tokenize(TEXTS).batch(np.arange(len(TEXTS))))
    (output * torch.linspace(-1, 1, output.numel()).view_as(output)).sum().backward()
    return torch.cat([weight.grad.flatten() for weight in encoder.parameters() if weight.requires_grad])


@pytest.mark.parametrize("architecture", ["bert", "roberta", "xlm-roberta", "distilbert", "electra"])
def test_the_unpadded_path_has_the_stock_models_outputs_and_gradients(tmp_path, architecture):
    encoder = load_encoder(write_encoder(tmp_path, architecture))
    assert encoder.unpadded
    found = vectors(encoder), gradients(encoder)
    in_bf16 = gradients(encoder, "bf16")
    encoder.unpadded = None
    torch.testing.assert_close(found, (vectors(encoder), gradients(encoder)), atol=2e-4, rtol=1e-3)
    assert torch.cosine_similarity(in_bf16, found[1], 0) > 0.99


def test_frozen_layers_multiply_in_8_bits_in_training_and_not_in_evaluation(bert):
    encoder = load_encoder(bert)
    encoder.freeze_layers(1)
    exact = vectors(encoder), gradients(encoder)
    encoder.multiply_in_8_bits(torch.float32)
    assert torch.equal(vectors(encoder), exact[0])
    assert 0 < (gradients(encoder) - exact[1]).norm() < 0.1 * exact[1].norm()


def test_dropped_tokens_leave_no_gap_and_a_text_keeps_its_ends():
    ids = torch.tensor([[1, 5, 6, 7, 2], [1, 8, 2, PADDING, PADDING]])
    is_dropped = torch.tensor([[True, True, False, True, True], [True] * 5])
    assert without_tokens(ids, is_dropped).tolist() == [[1, 6, 2, PADDING, PADDING], [1, 2, *[PADDING] * 3]]


def test_attention_is_the_same_in_c_in_torch_and_padded_as_on_a_gpu(monkeypatch):
    lengths = torch.tensor([37, 5, 1])
    parts = torch.randn(43, 3, 2, 16, generator=torch.Generator().manual_seed(0))
    expected = attend_padded(parts, lengths)
    torch.testing.assert_close(attend_within(parts, lengths), expected)
    monkeypatch.setenv("STOKER_NATIVE", "0")
    torch.testing.assert_close(attend_within(parts, lengths), expected)


def test_a_variant_that_the_unpadded_path_gets_wrong_runs_as_stock(tmp_path):
    encoder = load_encoder(write_encoder(tmp_path, is_decoder=True))
    assert UnpaddedBert.of(encoder.backbone) and not encoder.unpadded


def test_activation_checkpointing_is_not_passed_by(bert):
    encoder = load_encoder(bert)
    expected = gradients(encoder)
    recompute_blocks(encoder)
    assert not encoder.unpadded.is_usable
    torch.testing.assert_close(gradients(encoder), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["bert", "roberta", "t5", "mpnet", "modernbert"])
def test_sentence_transformers_gives_the_logits_of_a_saved_head(tmp_path, architecture):
    encoder = load_encoder(write_encoder(tmp_path / "base", architecture))
    head = encoder.add_head(3)
    torch.nn.init.normal_(head.linear.weight)
    head.temperature.fill_(2)
    folder = saved(encoder, tmp_path / "saved")
    torch.testing.assert_close(stock(folder).encode(TEXTS, convert_to_tensor=True), vectors(encoder))
    torch.testing.assert_close(vectors(load_encoder(folder)), vectors(encoder))
    assert not [name for name in encoder.state_dict() if "decoder" in name]

    copy = shutil.copytree(folder, tmp_path / "exported")
    finish_encoder_copy(folder, copy)
    assert not [name for name in read_weights(copy / "model.safetensors") if "Head" in name]
    torch.testing.assert_close(stock(copy).encode(TEXTS, convert_to_tensor=True), vectors(encoder))
    torch.testing.assert_close(vectors(load_encoder(copy)), vectors(encoder))


def test_a_model_keeps_its_own_pooling_layers_prompts_and_length(bert, tmp_path):
    model = stock(bert)
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

    model[1] = Pooling(32, POOLINGS[::-1])
    model.append(Dense(32 * len(POOLINGS), 8))
    model.append(Normalize())
    model.prompts = {"query": "query: ", "document": "passage: "}
    model.max_seq_length = 12
    model.save(str(tmp_path / "theirs"), create_model_card=False)
    encoder = load_encoder(tmp_path / "theirs")
    again = stock(saved(encoder, tmp_path / "ours"))
    for each in (model, again):
        torch.testing.assert_close(vectors(encoder, role="query"), each.encode_query(TEXTS, convert_to_tensor=True))
        torch.testing.assert_close(
            vectors(encoder, role="document"), each.encode_document(TEXTS, convert_to_tensor=True)
        )


def test_pairs_of_texts_get_their_token_types(bert):
    encoder = load_encoder(bert)
    pairs = [("red lamp", "blue bed"), (TEXTS[2], "rug")]
    tokens = encoder.reader.tokenize_pairs(pairs)
    torch.testing.assert_close(encoder.encode(tokens), stock(bert).encode(pairs, convert_to_tensor=True))
    assert (tokens.dropped > 0).tolist() == [False, True]


def test_windows_read_a_long_text_whole(bert):
    encoder = load_encoder(bert)
    encoder.reader.max_length = 5
    text = "red green blue lamp"
    assert encoder.reader.tokenize([text]).dropped.tolist() == [1]
    first, second = vectors(encoder, ["red green blue", "lamp"])
    encoder.reader.windows = 3
    torch.testing.assert_close(vectors(encoder, [text, "bed"])[0], (5 * first + 3 * second) / 8)


def test_e5_is_known_by_its_name_and_a_saved_model_by_its_files(tmp_path):
    assert load_encoder(write_encoder(tmp_path / "e5-small-v2")).reader.prompt("document") == "passage: "
    plain = load_encoder(write_encoder(tmp_path / "plain"))
    assert load_encoder(saved(plain, tmp_path / "beats-e5-small")).reader.prompt("document") == ""


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", [{"type": "custom_st.Transformer", "path": ""}], "never runs code"),
        ("modules.json", {"a": 1}, "damaged"),
        ("config.json", {"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "never runs code"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused(tmp_path, name, content, message):
    path = write_encoder(tmp_path) / name
    path.unlink() if content is None else path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        load_encoder(tmp_path)


@pytest.mark.parametrize(
    "text",
    ["Wo ist meine Karte?", "makanan di sini enak sekali", "¿Dónde está mi pedido?", "我的卡在哪里", "Где моя карта"],
)
def test_other_languages_get_a_multilingual_encoder(text):
    assert "multilingual" in default_encoder([text], torch.device("cpu"), "classify")


def test_english_and_code_get_the_english_encoder(shared_data):
    for name in ("banking77_train.csv", "emotion_train.csv", "stsb_train.csv"):
        with (shared_data / name).open(encoding="utf-8") as file:
            assert is_english([row[0] for row in csv.reader(file)])
    for name in ("code_search_train.jsonl", "pubmed_pairs.jsonl"):
        lines = (shared_data / name).read_bytes().splitlines()
        assert is_english([text for line in lines for text in json.loads(line).values()])
