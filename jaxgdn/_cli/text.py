"""Between text and tokens, by the model's own tokenizer and chat template."""

import collections
import os
from pathlib import Path
from typing import Any

from jaxgdn._core.contracts import require
from jaxgdn._models.folder import read_json


def read_prompts(given: list[str], file: Path | None) -> list[str]:
    try:
        lines = file.read_text("utf-8-sig").split("\n") if file else []
    except UnicodeError as error:
        raise ValueError(f"{file} is not UTF-8: {error}") from None
    require("\0" not in "".join(lines), f"{file} has NUL bytes, as UTF-16 does: save it as UTF-8")
    for number, prompt in enumerate(given, 1):
        require(prompt, f"prompt {number} is empty")
        require(prompt == prompt.encode(errors="ignore").decode(), f"prompt {number} is not UTF-8")
    texts = [*given, *filter(str.strip, lines)]
    require(texts, "there are no prompts: give some after the model, or in a --file")
    return texts


def read_tokenizer(folder: Path) -> Any:
    for name in ("config.json", "tokenizer.json"):
        require((folder / name).exists(), f"{folder} has no {name}", FileNotFoundError)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as that torch is absent.
    try:
        import transformers
    except ImportError:
        raise OSError("text needs a tokenizer: run `pip install 'jaxgdn[generate]'`") from None
    try:
        # An empty config keeps transformers from judging the model's, which `Model.load` does.
        options = {"config": transformers.PreTrainedConfig(), "trust_remote_code": False}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    except Exception as error:  # tokenizers raises the base class.
        raise ValueError(f"the tokenizer's files in {folder} cannot be read: {error}") from None
    if not tokenizer.chat_template and (file := folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json(file).get("chat_template")
    return tokenizer


def encode(
    tokenizer: Any, texts: list[str], raw: bool, system: str | None, thinking: bool | None
) -> list[list[int]]:
    if raw or not tokenizer.chat_template:
        cause = "--raw leaves that out" if raw else "the model has none"
        message = f"--system and --thinking need a chat template, and {cause}"
        require(system is None and thinking is None, message)
        return tokenizer(texts).input_ids
    switch = {} if thinking is None else {"enable_thinking": thinking}
    has_switch = "enable_thinking" in str(tokenizer.chat_template)
    require(has_switch or not switch, "the model's chat template has no switch for --thinking")
    first = [] if system is None else [{"role": "system", "content": system}]
    chats = [[*first, {"role": "user", "content": text}] for text in texts]
    try:
        options = {"add_generation_prompt": True, "tokenize": False, **switch}
        texts = tokenizer.apply_chat_template(chats, **options)
    except Exception as error:  # A template may raise anything.
        raise ValueError(f"the model's chat template fails: {error}") from None
    return tokenizer(texts, add_special_tokens=False).input_ids


def answer(tokenizer: Any, tokens: list[int], stops: list[str]) -> str:
    """Up to the first of the `stops`."""
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    return text[: min((text.index(x) for x in stops if x in text), default=None)]


class Pieces:
    """Decodes answers as their tokens come. A character may take several."""

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers.decoders import DecodeStream

        self._tokenizer = tokenizer.backend_tokenizer
        self._streams = collections.defaultdict[int, Any](
            lambda: DecodeStream(skip_special_tokens=True)
        )

    def add(self, index: int, token: int) -> str | None:
        return self._streams[index].step(self._tokenizer, token)
