"""Tokens per second for one prompt: stoker's decoder beside transformers' `generate`, greedy, taking turns."""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch
from common import machine, spread
from transformers import AutoModelForCausalLM

from stoker.data.tokenizer import Tokenizer
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import DecodingOptions
from stoker.models.language import load_language_model, prepare_for_decoding
from stoker.runtime.device import HALF_DTYPES, autocast, choose_device, choose_precision
from stoker.runtime.hub import local_folder


def with_stoker(options: argparse.Namespace, precision: str) -> Callable[[], str]:
    """What `stoker generate` does."""
    model = prepare_for_decoding(load_language_model(options.folder), options.device, precision)
    generator = Generator(model, options.tokenizer)

    def generate() -> str:
        with autocast(options.device, precision):
            decoding = DecodingOptions(max_new_tokens=options.tokens, temperature=0)
            [output] = generator.generate([Prompt(options.prompt)], decoding)
        if output.ended:
            raise SystemExit("The model ended its text early. Give another --prompt, or fewer --tokens.")
        return output.text

    return generate


def with_transformers(options: argparse.Namespace, precision: str) -> Callable[[], str]:
    model = AutoModelForCausalLM.from_pretrained(options.folder, dtype=HALF_DTYPES.get(precision, torch.float32))
    model.to(options.device)
    length = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}

    def generate() -> str:
        ids = torch.tensor([options.tokenizer.encode(options.prompt)], device=options.device)
        generated = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **length)
        return options.tokenizer.decode(generated[0, ids.shape[1] :].tolist())

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompt", default="The history of the steam engine begins")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", type=choose_device, default="auto")
    parser.add_argument("--precision", default="auto", help="a format to try besides fp32")
    options = parser.parse_args()
    options.folder = local_folder(options.model)
    options.tokenizer = Tokenizer.load(options.folder)

    decoders = {
        f"{name} {precision}": build(options, precision)
        for precision in dict.fromkeys(("fp32", choose_precision(options.precision, options.device)))
        for name, build in (("transformers", with_transformers), ("stoker", with_stoker))
    }
    texts = {name: generate() for name, generate in decoders.items()}  # This is the warm-up too.
    speeds: dict[str, list[float]] = {name: [] for name in decoders}
    for _ in range(options.repeats):
        for name, generate in decoders.items():
            start = time.perf_counter()
            generate()
            speeds[name].append(options.tokens / (time.perf_counter() - start))

    print(f"{machine()}\n{options.model} on {options.device}, {options.tokens} new tokens\n")
    print("| Decoder | Tokens/s | Against the first | Same text |\n|---|---|---|---|")
    first = next(iter(decoders))
    for name, found in speeds.items():
        same = "yes" if texts[name] == texts[first] else "no"
        print(f"| {name} | {spread(found, 1)} | {median(found) / median(speeds[first]):.2f} | {same} |")


if __name__ == "__main__":
    main()
