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
from jax.typing import DTypeLike

from jaxgdn._core.contracts import require

FLOATS = "BF16", "F16", "F32"
FP8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}
#: What a weight's scales are called. Despite the first name, both multiply it.
SCALES = "weight_scale_inv", "weight_scale"
#: Tensors that only GPTQ, AWQ, compressed-tensors, bitsandbytes and the like put in a module.
PACKED = "qweight", "weight_packed", "weight.absmax", "weight_zero_point", "scales", "W_q"


class Folder:
    """Opening it reads no tensor. Every error about a file names the file.

    Attributes:
      config: The whole of config.json.
      text_config: The part of it that describes the language model.
      files: For each tensor, the files that hold it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = pathlib.Path(path)
        self.config_file = self.path / "config.json"
        self.config = _read_json(self.config_file)
        self.text_config = self.config.get("text_config") or self.config
        message = f"{self.config_file}: `text_config` must be a JSON object"
        require(isinstance(self.text_config, dict), message)
        self.files: dict[str, list[pathlib.Path]] = {}
        for listing in self._listings():
            for name, file in _contents(listing).items():
                self.files.setdefault(name, []).append(file)

    def tensor(self, name: str, dtype: DTypeLike | None = None) -> np.ndarray:
        """With its scales applied. Without a `dtype`, FP8 is widened to that of the model."""
        self.refuse_quantised(name)
        stored = self._read(name)
        is_fp8, module = stored.itemsize == 1, name.removesuffix("weight")
        scales = [module + suffix for suffix in SCALES if module + suffix in self.files]
        missing = f"the tensor `{module + SCALES[0]}` is missing from {self.path}"
        require(scales or not is_fp8, f"{missing}, and `{name}` is FP8")
        if dtype is None:
            dtype = self._model_dtype() if is_fp8 else stored.dtype
        if scales:
            stored = stored.astype(np.float32) * self._scales(scales[0], stored.shape)
        return stored.astype(dtype, copy=False)

    def refuse_quantised(self, name: str) -> None:
        """Raises if the tensor is stored in a packed form, under this name or another."""
        module, cannot = name.removesuffix("weight"), "quantised layers are not supported, but FP8"
        for packed in (module + suffix for suffix in PACKED):
            require(packed not in self.files, f"{self.path} has the tensor `{packed}`: {cannot} is")
        if name in self.files:
            with self._holder(name) as (path, file):
                dtype = file.get_slice(name).get_dtype()
            message = f"the tensor `{name}` in {path} is {dtype}: {cannot} is"
            require(dtype in (*FLOATS, *FP8), message)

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

    def _read(self, name: str) -> np.ndarray:
        with self._holder(name) as (path, file):
            dtype = FP8.get(file.get_slice(name).get_dtype())
            return _read_fp8(path, name).view(dtype) if dtype else file.get_tensor(name)

    def _scales(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Broadcastable to `shape`, from one for the tensor, for each row or for each block."""
        self.refuse_quantised(name)
        scales = self._read(name).astype(np.float32)
        if scales.size == 1:
            return scales.reshape(())
        if len(shape) == 2 and scales.shape in (shape[:1], (shape[0], 1)):
            return scales.reshape(-1, 1)
        block = (self._setting("quantization_config") or {}).get("weight_block_size") or (128, 128)
        places = [np.arange(size) // step for size, step in zip(shape, block, strict=False)]
        blocks = tuple(int(place[-1]) + 1 for place in places)
        needs = f"the tensor `{name}` in {self.files[name][0]} must have shape {blocks}"
        message = f"{needs}, for blocks of {tuple(block)} in {shape}; got {scales.shape}"
        require(len(shape) == 2 and scales.shape == blocks, message)
        return scales[np.ix_(*places)]

    def _model_dtype(self) -> Any:
        named = self._setting("dtype") or self._setting("torch_dtype")
        return jnp.dtype(named if named in ("float16", "float32") else "bfloat16")

    def _setting(self, key: str) -> Any:
        return self.text_config.get(key) or self.config.get(key)


def _read_json(path: pathlib.Path) -> dict[str, Any]:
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
    listed: Any = _read_json(path).get("weight_map")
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


def _read_fp8(path: pathlib.Path, name: str) -> np.ndarray:
    """The tensor's bytes. safetensors has checked the file, but gives FP8 only to torch."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, end = entry["data_offsets"]
        return np.fromfile(file, np.uint8, end - start, offset=start).reshape(entry["shape"])
