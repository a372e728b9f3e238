"""A Hugging Face model folder: its config, and its tensors by name."""

import functools
import json
import os
import pathlib
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxgdn._core.contracts import require

ADAPTER_CONFIG, GENERATION_CONFIG = "adapter_config.json", "generation_config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
#: A file lists its tensors as it opens, which must not happen for each of thousands of experts.
OPEN_FILES = 4
_ONE_BYTE = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
}


class Tensors:
    """Those in some safetensors files or indexes. Every error about a file names the file.

    Attributes:
      path: The folder or file that stands for them all in messages.
      files: For each tensor, the files that hold it.
    """

    def __init__(self, path: pathlib.Path, listings: list[pathlib.Path]) -> None:
        self.path = path
        self.files: dict[str, list[pathlib.Path]] = {}
        self._open_file = functools.lru_cache(OPEN_FILES)(_File)
        for listing in listings:
            for name, file in _contents(listing).items():
                self.files.setdefault(name, []).append(file)

    def holds(self, name: str) -> bool:
        """An index may list a tensor that its file lacks."""
        return name in self.files and name in self._file(name).names

    def stored_type(self, name: str) -> str:
        """As safetensors calls it, such as "BF16"."""
        return self._holder(name).opened.get_slice(name).get_dtype()

    def read(self, name: str) -> np.ndarray:
        file, dtype = self._holder(name), _ONE_BYTE.get(self.stored_type(name))
        return file.read_bytes(name).view(dtype) if dtype else file.opened.get_tensor(name)

    def _holder(self, name: str) -> "_File":
        file = self._file(name)
        require(name in file.names, f"the tensor `{name}` is missing from {file.path}")
        return file

    def _file(self, name: str) -> "_File":
        require(name in self.files, f"the tensor `{name}` is missing from {self.path}")
        path, *others = self.files[name]
        rivals = " and ".join(map(str, self.files[name]))
        require(not others, f"the tensor `{name}` is in {rivals}: name one model.safetensors")
        message = f"the tensor `{name}` should be in {path}, which is missing"
        require(path.exists(), message, FileNotFoundError)
        return self._open_file(path)


class Folder(Tensors):
    """The model's own tensors. Opening it reads none of them.

    Attributes:
      config: The whole of config.json.
      text_config: The part of it that describes the language model.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = pathlib.Path(path)
        self.config_file = self.path / "config.json"
        is_bare = (self.path / ADAPTER_CONFIG).exists() and not self.config_file.exists()
        message = (
            f"{self.path} has an adapter and no config.json: put it in its base model's folder"
        )
        require(not is_bare, message, FileNotFoundError)
        self.config = read_json(self.config_file)
        self.text_config = self.config.get("text_config") or self.config
        message = f"{self.config_file}: `text_config` must be a JSON object"
        require(isinstance(self.text_config, dict), message)
        super().__init__(self.path, self._listings())

    def setting(self, key: str) -> Any:
        """The language model's, or else the whole model's."""
        return self.text_config.get(key) or self.config.get(key)

    def generation_config(self) -> dict[str, Any]:
        """Where the folder has none, or it names no last token, the config does."""
        file = self.path / GENERATION_CONFIG
        given = read_json(file) if os.path.lexists(file) else {}
        ends = (x.get("eos_token_id") for x in (given, self.config, self.text_config))
        return given | {"eos_token_id": next((x for x in ends if x is not None), None)}

    def _listings(self) -> list[pathlib.Path]:
        """The file that transformers would open. Failing that, any others with weights."""
        if named := self.config.get("transformers_weights"):
            return [self.path / str(named)]
        for name in (SINGLE, INDEX):
            if os.path.lexists(self.path / name):
                return [self.path / name]
        found = sorted(self.path.glob("*.safetensors"))
        found = [path for path in found if not path.name.startswith((".", "adapter_"))]
        require(found, f"`folder` has no .safetensors file: {self.path}", FileNotFoundError)
        return found


def read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    require(isinstance(value, dict), f"{path} must hold a JSON object")
    return value


def _contents(path: pathlib.Path) -> dict[str, pathlib.Path]:
    """The tensors that an index or a weights file lists, each with its file."""
    if path.suffix != ".json":
        with _open(path) as file:
            return dict.fromkeys(file.keys(), path)
    listed: Any = read_json(path).get("weight_map")
    require(isinstance(listed, dict), f"{path} has no `weight_map`")
    files = {file: path.parent / file for file in set(map(str, listed.values()))}
    return {name: files[str(file)] for name, file in listed.items()}


def _open(path: pathlib.Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        causes = "Its download may be cut short, or it may be a Git LFS pointer"
        raise ValueError(f"{path} is not a valid safetensors file ({error}). {causes}") from None
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error}") from None


class _File:
    def __init__(self, path: pathlib.Path) -> None:
        self.path, self.opened = path, _open(path)
        self.names = set(self.opened.keys())

    def read_bytes(self, name: str) -> np.ndarray:
        """safetensors has checked the file, but gives FP8 only to torch."""
        first, entries = self._header
        start, end = entries[name]["data_offsets"]
        stored = np.fromfile(self.path, np.uint8, end - start, offset=first + start)
        return stored.reshape(entries[name]["shape"])

    @functools.cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        """Where the data begin, and what lies there."""
        with self.path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return file.tell(), entries
