"""A Hugging Face model folder: its config, and its tensors by name."""

import contextlib
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxgdn._core.contracts import require

ADAPTER_CONFIG = "adapter_config.json"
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
        for listing in listings:
            for name, file in _contents(listing).items():
                self.files.setdefault(name, []).append(file)

    def stored_type(self, name: str) -> str:
        """As safetensors calls it, such as "BF16"."""
        with self._holder(name) as (_, file):
            return file.get_slice(name).get_dtype()

    def read(self, name: str) -> np.ndarray:
        with self._holder(name) as (path, file):
            dtype = _ONE_BYTE.get(file.get_slice(name).get_dtype())
            return _read_bytes(path, name).view(dtype) if dtype else file.get_tensor(name)

    @contextlib.contextmanager
    def _holder(self, name: str) -> Iterator[tuple[pathlib.Path, Any]]:
        require(name in self.files, f"the tensor `{name}` is missing from {self.path}")
        path, *others = self.files[name]
        rivals = " and ".join(map(str, self.files[name]))
        require(not others, f"the tensor `{name}` is in {rivals}: name one model.safetensors")
        message = f"the tensor `{name}` should be in {path}, which is missing"
        require(path.exists(), message, FileNotFoundError)
        with _open(path) as file:
            require(name in set(file.keys()), f"the tensor `{name}` is missing from {path}")
            yield path, file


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

    def _listings(self) -> list[pathlib.Path]:
        """The file that transformers would open. Failing that, any others with weights."""
        if named := self.config.get("transformers_weights"):
            return [self.path / str(named)]
        for name in ("model.safetensors", "model.safetensors.index.json"):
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


def _read_bytes(path: pathlib.Path, name: str) -> np.ndarray:
    """safetensors has checked the file, but gives FP8 only to torch."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, end = entry["data_offsets"]
        return np.fromfile(file, np.uint8, end - start, offset=start).reshape(entry["shape"])
