"""Trains a small hybrid with an MTP head on a folder of text files, saves it, and generates.

python examples/train.py trained && jaxgdn generate trained "def main(" --drafts 3
"""

import argparse
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
import transformers
from tqdm import tqdm

import jaxgdn

#: A token is a byte, or else the one that ends a file.
END = 256
SIZES = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 8}
SIZES |= {"num_attention_heads": 6, "linear_num_key_heads": 3, "linear_num_value_heads": 6}
#: The MTP head's share of the loss, and how many files there are for each that is held out.
DRAFT_WEIGHT, HELD_OUT = 0.3, 20


def read_texts(folder: Path, pattern: str) -> tuple[np.ndarray, np.ndarray]:
    """The tokens to train on, and those that are held out."""
    files = [x for x in sorted(folder.rglob(pattern)) if x.is_file()]
    files = [x for x in files if "site-packages" not in x.relative_to(folder).parts]
    if len(files) < 2:
        raise SystemExit(f"{folder} needs at least two files that match {pattern}")
    texts = [np.append(np.fromfile(x, np.uint8), np.int16(END)) for x in files]
    trained = [x for i, x in enumerate(texts) if i % HELD_OUT]
    return np.concatenate(trained), np.concatenate(texts[::HELD_OUT])


def batches(text: np.ndarray, rows: int, length: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    while True:
        places = rng.integers(len(text), size=(rows, 1)) + np.arange(length + 2)
        yield text.take(places, mode="wrap").astype(np.int32)


def losses(model: jaxgdn.Model, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The whole loss, and that of the next token. The weights stay float32 between the steps."""
    logits, drafted = model.astype(jnp.bfloat16)(tokens[:, :-2], mtp=True)
    entropy = optax.softmax_cross_entropy_with_integer_labels
    following = entropy(logits, tokens[:, 1:-1]).mean()
    return following + DRAFT_WEIGHT * entropy(drafted, tokens[:, 2:])[:, :-1].mean(), following


def train(model: jaxgdn.Model, data: Iterator[np.ndarray], steps: int) -> tuple[jaxgdn.Model, Any]:
    """Also returns each step's loss of the next token."""
    rate = optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 20, steps, 1e-4)
    matrices = jax.tree.map(lambda x: x.ndim > 1, model)
    adam = optax.adamw(rate, b2=0.95, weight_decay=0.1, mask=lambda _: matrices)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), adam)

    @jax.jit(donate_argnums=(0, 1), compiler_options={"xla_gpu_enable_triton_gemm": False})
    def step(model: jaxgdn.Model, state: Any, tokens: jax.Array) -> Any:
        gradients, loss = jax.grad(losses, has_aux=True)(model, tokens)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, loss

    state, curve = jax.jit(optimizer.init)(model), []
    for i in (bar := tqdm(range(steps), "Training", disable=None)):
        model, state, loss = step(model, state, next(data))
        curve.append(loss)
        if i % 50 == 0:
            bar.set_postfix(loss=float(loss))
    return model.astype(jnp.bfloat16), np.array(jax.device_get(curve))


def byte_tokenizer() -> Any:
    """It has no merges, and a character beyond ASCII falls back to its bytes."""
    words = {chr(i) if i < 128 else f"<0x{i:02X}>": i for i in range(END)} | {"<end>": END}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(words, [], byte_fallback=True))
    decoders = tokenizers.decoders
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, library = parser.add_argument, sysconfig.get_path("stdlib")
    add("out", type=Path, help="the folder to save the model in")
    add("--texts", type=Path, default=library, help="a folder (default: Python's own library)")
    add("--pattern", default="*.py", help="of the files in it (default: %(default)s)")
    for name, default in {"steps": 2000, "rows": 4, "length": 8192}.items():
        add(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    args = parser.parse_args(argv)
    if min(args.steps, args.rows, args.length - 1) < 1:
        parser.error("--steps and --rows must be at least 1, and --length 2")

    text, _ = read_texts(args.texts, args.pattern)
    config: Any = SIZES | {"vocab_size": END + 1, "eos_token_id": END, "mtp_num_hidden_layers": 1}
    model = jaxgdn.Model.random(jax.random.key(0), dtype=jnp.float32, **config)
    model, curve = train(model, batches(text, args.rows, args.length), args.steps)
    print(f"On {len(text):,} tokens of text, the last steps' loss is {curve[-20:].mean():.3f}.")
    model.save(args.out)
    (tokenizer := byte_tokenizer()).save_pretrained(args.out)

    prompt = tokenizer.encode("def main(")
    [tokens] = jaxgdn.generate(model, [prompt], max_new_tokens=300, temperature=0.7, top_k=20)
    print(tokenizer.decode(prompt + tokens))


if __name__ == "__main__":
    main()
