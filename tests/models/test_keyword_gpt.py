"""`KeywordGPT` and the head at targets only, against unpadded rows scored one at a time."""

import pytest
import torch
from torch.nn import functional as F

from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.tasks.keywords.keyword_gpt import KeywordGPT

PASSAGES = torch.tensor([[5, 0, 0, 0], [5, 6, 7, 0]])


def token_losses(model, prefix, passage):
    ids = torch.tensor([[*prefix, *passage]])
    losses = F.cross_entropy(model(input_ids=ids).logits[0, :-1], ids[0, 1:], reduction="none")
    return losses[max(len(prefix) - 1, 0) :]


def test_padding_is_masked_and_the_real_end_token_is_not(random_gpt, characters):
    inner = random_gpt(characters)
    model = KeywordGPT(inner, end_id=0)
    batch = {"input_ids": PASSAGES, "keyword_ids": torch.zeros(2, 1, dtype=torch.long), "labels": PASSAGES}
    expected = torch.cat([token_losses(inner, [], [5, 0]), token_losses(inner, [], [5, 6, 7, 0])])
    assert model.count_targets(batch) == len(expected) == 4
    assert model(**batch).loss.item() == pytest.approx(expected.mean().item(), rel=1e-5)


@pytest.mark.parametrize("architecture", ["gpt2", "modern"])
@pytest.mark.parametrize(
    ("pad", "keywords", "passages"),
    [
        (0, [[8, 9, 3], [4, 0, 0]], [[5, 0, 0, 0], [5, 6, 7, 0]]),
        (0, [[0, 8, 9, 3], [0, 0, 0, 4]], [[0, 0, 0, 5, 0], [0, 5, 6, 7, 0]]),
        (-1, [[8, 9, 3], [4, -1, -1]], [[5, 0, -1, -1], [5, 6, 7, 0]]),
    ],
)
def test_padding_on_either_side_of_either_tensor_changes_nothing(
    random_gpt, characters, architecture, pad, keywords, passages
):
    inner, ids = random_gpt(characters, architecture), torch.tensor(passages)
    model = KeywordGPT(inner, end_id=0, pad_id=pad, opening=[0], closing=[2])
    batch = {"input_ids": ids, "keyword_ids": torch.tensor(keywords), "labels": ids}
    output = model(**batch)
    expected = torch.cat([token_losses(inner, [0, 8, 9, 3, 2], [5, 0]), token_losses(inner, [0, 4, 2], [5, 6, 7, 0])])
    assert model.count_targets(batch) == len(expected) == 6
    assert output.loss.item() == pytest.approx(expected.mean().item(), rel=1e-5)
    assert output.logits.shape == (*ids.shape, characters.vocab_size)
    plain = inner(input_ids=torch.tensor([[0, 4, 2, 5, 6, 7, 0]])).logits[0, 3:]
    torch.testing.assert_close(output.logits[1, -4:], plain, atol=1e-4, rtol=1e-4)


def test_a_loaded_model_is_prompted_as_the_job_prompts_it(random_gpt, bpe, save_model):
    inner, form = random_gpt(bpe), PromptFormat(closer=".")
    folder = save_model(inner, bpe)
    form.save(folder)
    passage = [*bpe.encode(" The cat"), bpe.end_id]
    ids, keywords = torch.tensor([passage]), torch.tensor([bpe.encode(" cat, red door")])
    loss = KeywordGPT.from_pretrained(folder)(input_ids=ids, keyword_ids=keywords, labels=ids).loss
    expected = token_losses(inner, form.prompt_ids(bpe, ["cat", "red door"]), passage).mean()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)


def test_it_trains_in_the_trainer_with_exact_accumulation(random_gpt, characters):
    from stoker import Trainer

    batch = {"input_ids": PASSAGES, "keyword_ids": torch.tensor([[8, 9], [4, 0]]), "labels": PASSAGES}
    models = [KeywordGPT(random_gpt(characters, dropout=0.0), end_id=0) for _ in range(2)]
    models[0](**batch).loss.backward()
    torch.optim.SGD(models[0].parameters(), lr=0.1).step()
    trainer = Trainer(models[1])
    trainer.compile(loss=None, optimizer=torch.optim.SGD(models[1].parameters(), lr=0.1), grad_accumulation_steps=2)
    trainer.fit([{name: rows[[row]] for name, rows in batch.items()} for row in range(2)], verbose=0)
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())
