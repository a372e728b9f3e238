"""Generates text with Qwen3.5 for many prompts at once. docs/whole_model.md explains it.

python examples/serve.py Qwen/Qwen3.5-0.8B "Why is the sky blue?" "Name three rivers."
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import loading
import transformers
from scheduler import Server
from tqdm import tqdm

parser = argparse.ArgumentParser(description="Generates text with Qwen3.5, dense or MoE.")
add = parser.add_argument
add("model", help="a folder, or a name on the Hugging Face Hub")
add("prompts", nargs="*", default=[])
add("--file", type=Path, help="a UTF-8 file with one more prompt on each line")
add("--raw", action="store_true", help="continue the prompts as they are, with no chat template")
add("--new-tokens", type=int, default=256, help="the most for a prompt (default: %(default)s)")
add("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
add("--seed", type=int, default=0)
add("--batch", type=int, default=64, help="the most sequences at once (default: %(default)s)")
add("--chunk", type=int, default=512, help="tokens of prompts in a step (default: %(default)s)")
add("--prefixes", type=int, default=4, help="shared prefixes to keep (default: %(default)s)")
add("--backend", choices=["auto", "mosaic", "xla"], default="auto", help="for jaxgdn's operations")
add("--attention", choices=["auto", "cudnn", "xla"], default="auto", help="for JAX's attention")
add("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
add("--checkpoint-dtype", choices=["int8"], help="keep the recurrent states in 8 bits")
add("--devices", type=int, help="how many to divide the model among (default: all)")
add("--distributed", nargs=3, metavar=("HOST:PORT", "PROCESSES", "RANK"), help="for several hosts")


def find(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    wanted = ["*.json", "*.jinja", "*.txt", "model*.safetensors"]
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))
    except (OSError, ValueError) as error:
        raise OSError(f"{model} is not a folder, and the Hub did not give it: {error}") from None


def read_prompts(args: argparse.Namespace) -> list[str]:
    try:
        lines = args.file.read_text("utf-8-sig").split("\n") if args.file else []
    except UnicodeError as error:
        raise ValueError(f"{args.file} is not UTF-8: {error}") from None
    if not (texts := [*args.prompts, *filter(str.strip, lines)]):
        raise ValueError("there are no prompts: give some after the model, or in a --file")
    return texts


def choose_devices(args: argparse.Namespace) -> list[Any]:
    if args.distributed:
        address, processes, rank = args.distributed
        options: Any = {"cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, int(processes), int(rank), **options)
    fewest = jax.device_count() if args.distributed else 1
    if args.devices is not None and not fewest <= args.devices <= jax.device_count():
        raise ValueError(f"--devices must be from {fewest} to {jax.device_count()}")
    return jax.devices()[: args.devices]


def stop_tokens(folder: Path, tokenizer: Any, config: Any) -> set[int]:
    ends = [tokenizer.eos_token_id, config.eos_token_id]
    if (folder / "generation_config.json").exists():
        ends.append(transformers.GenerationConfig.from_pretrained(folder).eos_token_id)
    return set(jax.tree.leaves(ends))


def run(args: argparse.Namespace) -> None:
    texts, devices, folder = read_prompts(args), choose_devices(args), find(args.model)
    if not (folder / "tokenizer.json").exists():
        raise FileNotFoundError(f"{folder} has no tokenizer.json")
    model = loading.load(folder, devices, args.dtype)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        raise ValueError(f"the tokenizer's files in {folder} cannot be read: {error}") from None
    inputs = texts
    if tokenizer.chat_template and not args.raw:
        chats = [[{"role": "user", "content": text}] for text in texts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts = tokenizer(inputs, add_special_tokens=False).input_ids

    print("Compiling", file=sys.stderr)
    batch = min(args.batch, len(prompts))
    server = Server(
        model,
        batch=batch,
        length=max(map(len, prompts)) + args.new_tokens,
        prefixes=min(args.prefixes, len(prompts) - 1),
        checkpoint_dtype=args.checkpoint_dtype,
        **{x: vars(args)[x] for x in ("chunk", "temperature", "seed", "backend", "attention")},
    )
    stop, start = stop_tokens(folder, tokenizer, model.config), time.perf_counter()
    outputs: list[list[int]] = [[] for _ in prompts]
    most = len(prompts) * args.new_tokens
    with tqdm(desc="Generating", total=most, unit="token", disable=None) as progress:
        for new in server.stream(prompts, args.new_tokens, stop):
            for index, token in new:
                outputs[index].append(token)
                progress.total -= (args.new_tokens - len(outputs[index])) * (token in stop)
            progress.update(len(new))
    seconds, count = time.perf_counter() - start, sum(map(len, outputs))
    if jax.process_index() == 0:
        for text, tokens in zip(texts, outputs, strict=True):
            answer = tokenizer.decode(tokens, skip_special_tokens=True)
            print(json.dumps({"prompt": text, "text": answer}, ensure_ascii=False))
        speed = f"{count:,} tokens in {seconds:.2f} s: {count / seconds:,.0f} tokens a second."
        reused = f"{server.reused:,} of the prompts' {sum(map(len, prompts)):,} tokens were cached."
        print(speed, reused, file=sys.stderr)


def main(argv: list[str] | None = None) -> None:
    args = parser.parse_intermixed_args(argv)
    for name, least in {
        "new_tokens": 1,
        "batch": 1,
        "chunk": 1,
        "prefixes": 0,
        "temperature": 0,
    }.items():
        if not vars(args)[name] >= least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    try:
        run(args)
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.exit(f"{parser.prog}: lower --batch or --new-tokens, or add devices: {error}")


if __name__ == "__main__":
    main()
