"""Trains a tiny model of every family in transformers' table of causal language models on noise.

The noise is 16 letters drawn at random, on which no honest loss is below ln 16. Each family goes through
`stoker pretrain`, `evaluate` and `generate`, and stock transformers then checks what they reported.

    python scripts/sweep_families.py [FAMILY...]
"""

import contextlib
import io
import json
import math
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from stoker.cli.main import main as stoker

LETTERS = "abcdefghijklmnop"
VOCABULARY = len(LETTERS) + 2  # With the end token and the unknown token.
BLOCK = 16
MOST_WEIGHTS = 7_000_000
PROMPTS = ["abcde", "po"]
NEW_TOKENS = 4

# The names under which families state their sizes, and a small value for each.
SMALL = {
    32: "hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "hidden_size_global adapter_in_dim adapter_input_size "
    "attention_hidden_size input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner d_ff dff dim_ff ffn_hidden_size "
    "intermediate_size_mlp feed_forward_size dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank index_head_dim mamba_d_head "
    "mamba_head_dim shared_experts_intermediate_size qk_head_dim",
    8: "head_dim d_head dim_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size "
    "hidden_size_per_layer_input global_head_dim swa_head_dim attention_head_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_decoder_attention_heads num_key_value_heads num_local_experts num_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads linear_num_heads rotary_dim mamba_n_heads mamba_num_heads "
    "index_n_heads zero_expert_num",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers depth "
    "num_experts_per_token num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_expert_group n_shared_experts "
    "index_kv_heads index_num_heads",
    6: "sliding_window window_size attention_window_size attention_chunk_size",
    0: "num_kv_shared_layers",
    64: "max_position_embeddings n_positions max_seq_len max_target_positions mamba_d_ssm",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
# Sizes that are set even where the default is None.
NEEDED = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
NEEDED += ("index_n_heads", "index_kv_heads", "index_head_dim")

# What a family needs besides, where its sizes depend on each other.
PARTICULAR: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 16},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "gemma3n_text": {"intermediate_size": 48},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {
        "is_decoder": True,
        "axial_pos_embds": False,
        "attn_layers": ["local", "local"],
        "local_attn_chunk_length": 4,
    },
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "mamba", "hybrid"], "attention_hidden_size": 64},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
}


class Result(NamedTuple):
    kind: str
    """trained, refused, not built or WRONG."""
    detail: str


def shrunk(config: PreTrainedConfig) -> dict[str, Any]:
    """The changes that make a configuration small."""
    changes: dict[str, Any] = {}
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in config.to_dict().items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            changes[name] = {"model_type": part.model_type} | shrunk(part)
        elif name in SIZES and (type(value) is int or name in NEEDED):
            changes[name] = SIZES[name]
        elif name.endswith("_token_id") and type(value) is int:
            changes[name] = min(value, 1)
        elif name == "per_layer_config":
            continue  # It is derived again, from the other sizes.
        elif isinstance(value, list) and len(value) == layers:
            # One layer of each of two kinds, where there are several.
            changes[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    return changes


def write_small_config(family: str, path: Path, options: dict[str, Any]) -> None:
    """Write a config.json with which stock transformers builds a small model and runs it."""
    changes = shrunk(AutoConfig.for_model(family)) | PARTICULAR.get(family, {}) | options
    path.write_text(json.dumps({"model_type": family} | changes))
    with torch.device("meta"):
        meta_model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
    if (size := sum(tensor.numel() for tensor in [*meta_model.parameters(), *meta_model.buffers()])) > MOST_WEIGHTS:
        raise ValueError(f"{size:,} weights are left")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path), dtype=torch.float32)
    model(input_ids=torch.arange(2, 2 + BLOCK)[None], use_cache=False).logits.sum().backward()


def command(*arguments: object) -> tuple[int, str, str]:
    """A command's exit status, output and last message."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = stoker([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue().strip().rpartition("\n")[2]


def output_of(*arguments: object) -> list[dict[str, Any]]:
    status, out, message = command(*arguments, "--json", "--precision", "fp32")
    if status:
        raise RuntimeError(f"{arguments[0]}: {message}")
    return [json.loads(line) for line in out.splitlines()]


@torch.no_grad()
def faults(folder: Path, held_out: str) -> list[str]:
    """Where the commands disagree with stock transformers on the model that was saved."""
    run = folder / "run"
    model = AutoModelForCausalLM.from_pretrained(run / "final", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(run / "final")

    def logits(ids: list[int]) -> torch.Tensor:
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]

    found = []
    ids = tokenizer(held_out).input_ids
    windows = [ids[start : start + BLOCK + 1] for start in range(0, len(ids) - 1, BLOCK)]
    scores = torch.cat([logits(window[:-1]) for window in windows])
    truth = F.cross_entropy(scores, torch.tensor(ids[1:])).item()
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    [evaluated] = output_of("evaluate", run / "final", folder / "val.txt")
    for name, loss in {"the run": rows[-1]["eval/loss"], "evaluate": evaluated["loss"]}.items():
        if not math.isclose(loss, truth, rel_tol=1e-4):
            found.append(f"{name} reports {loss:.4f}, and the logits give {truth:.4f}")
    # The margin is the luck of a few hundred letters.
    if (lowest := min(truth, *(row.get("train/loss", truth) for row in rows))) < math.log(len(LETTERS)) - 0.05:
        found.append(f"a loss of {lowest:.4f} on noise")
    moved = logits(ids[: BLOCK // 2] + ids[BLOCK : BLOCK + BLOCK // 2])[: BLOCK // 2] - scores[: BLOCK // 2]
    if moved.abs().max() > 1e-4 * scores.abs().max():
        found.append("it sees ahead")

    greedy = ["--temperature", 0, "--max-new-tokens", NEW_TOKENS]
    for row in output_of("generate", run / "final", "--input", folder / "prompts.txt", *greedy):
        ids = tokenizer(row["prompt"]).input_ids
        for token in tokenizer.convert_tokens_to_ids(re.findall("<unk>|.", row["text"])):
            scores = logits(ids)[-1, :VOCABULARY]
            if scores[token] < scores.max() - 1e-4:
                found.append(f"generate wrote {row['text']!r} after {row['prompt']!r}, which is not the likeliest")
                break
            ids.append(token)
    return found


def try_family(family: str, folder: Path, **options: Any) -> Result:
    """Train, score and generate with one family, in an empty folder."""
    config = folder / "config.json"
    try:
        write_small_config(family, config, options)
    except Exception as error:
        return Result("not built", f"{type(error).__name__}: {error}")
    noise = "".join(random.Random(0).choices(LETTERS, k=1000))
    held_out = noise[: 6 * BLOCK + 6]
    (folder / "val.txt").write_text(held_out)
    (folder / "train.txt").write_text(noise[len(held_out) :])
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    data = [folder / "train.txt", "--val-file", folder / "val.txt", "--tokenizer", "char", "--block-size", BLOCK]
    recipe = ["--max-steps", 3, "--batch-size", 16, "--optimizer", "adamw", "--lr", 1e-3, "--precision", "fp32"]
    try:
        status, _, message = command(
            "pretrain", *data, "--model-config", config, *recipe, "--logging-steps", 1, "--output-dir", folder / "run"
        )
        if status:
            is_refused = status == 2 and not (folder / "run").exists()
            return Result("refused" if is_refused else "WRONG", message.replace(str(config), "it"))
        found = faults(folder, held_out)
    except Exception as error:
        return Result("WRONG", f"{type(error).__name__}: {error}")
    return Result("WRONG", "; ".join(found)) if found else Result("trained", "")


def main(families: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts: Counter[str] = Counter()

    def report(family: str, suffix: str = "", **options: Any) -> Result:
        with tempfile.TemporaryDirectory() as folder:
            result = try_family(family, Path(folder), **options)
        counts[result.kind + suffix] += 1
        print(f"{family + suffix:<36}{result.kind:<11}{' '.join(result.detail.split()):.240}", flush=True)
        return result

    for family in families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if "is_decoder" in report(family).detail:  # Follow the refusal's advice.
            report(family, " as a decoder", is_decoder=True)
    print(f"transformers {transformers.__version__}: " + ", ".join(f"{n} {kind}" for kind, n in counts.most_common()))
    return int(any(kind.startswith("WRONG") for kind in counts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
