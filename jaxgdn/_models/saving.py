"""Writes a whole model as a Hugging Face folder."""

import itertools
import json
import os
import pathlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils

from jaxgdn._core.contracts import require
from jaxgdn._models.architecture import Architecture
from jaxgdn._models.blocks import Weights
from jaxgdn._models.folder import ADAPTER_CONFIG, GENERATION_CONFIG, INDEX, SINGLE, read_json
from jaxgdn._models.layer import Layer
from jaxgdn._models.outline import BY_WORD, by_path
from jaxgdn._models.weights import stored_layer
from jaxgdn.sharding import reorder_layer

#: The host holds one file at a time.
FILE_BYTES = 4 << 30
#: These describe the files that a model came from.
STALE = "quantization_config", "transformers_weights", "torch_dtype", "auto_map", "_name_or_path"
Tensor = tuple[str, np.ndarray]


def save(
    path: str | os.PathLike[str],
    weights: Weights,
    architecture: Architecture,
    config: dict[str, Any],
    generation_config: dict[str, Any],
) -> None:
    """The files appear only once all are written."""
    folder, kind, tensors = pathlib.Path(path), architecture.kind, _tensors(weights, architecture)
    _require_room(folder, kind.model_type)
    if jax.process_index():
        for _ in tensors:  # Every process takes part in gathering them.
            pass
        return
    config = {key: x for key, x in config.items() if key not in STALE} | {
        "model_type": kind.model_type,
        "architectures": [kind.class_name],
        "dtype": weights.embed_tokens.dtype.name,
        "tie_word_embeddings": weights.lm_head is None,
        "mtp_num_hidden_layers": int(weights.mtp is not None),
    }
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as name:
        draft = pathlib.Path(name)
        _write_tensors(draft, tensors)
        _write_json(draft / "config.json", config)
        _write_json(draft / GENERATION_CONFIG, generation_config)
        old = {*folder.glob("model-*.safetensors"), folder / SINGLE, folder / INDEX}
        for file in sorted(draft.iterdir(), reverse=True):
            old.discard(file.replace(folder / file.name))
        for file in old:
            file.unlink(missing_ok=True)


def _require_room(folder: pathlib.Path, model_type: str) -> None:
    """Saving over a model that has other parts, such as for images, would destroy those."""
    message = f"{folder} has an {ADAPTER_CONFIG}, which would apply to the new weights too"
    require(not (folder / ADAPTER_CONFIG).exists(), message, FileExistsError)
    if (folder / "config.json").exists():
        found = read_json(folder / "config.json").get("model_type")
        message = f"{folder} holds a model of another type, {found!r}: save to a new folder"
        require(found == model_type, message, FileExistsError)


def _tensors(weights: Weights, architecture: Architecture) -> Iterator[Tensor]:
    parts: dict[str, Any] = {}
    by_path(parts.setdefault, weights)
    for path, part in parts.items():
        own, name = jax.tree.map(_on_host, part), path
        name = name if path.startswith(("mtp.", "lm_head")) else f"model.{path}"
        if isinstance(own, Layer):
            tensors = stored_layer(reorder_layer(own, 1), architecture.linear)
            yield from ((f"{name}.{key}", x) for key, x in tensors.items())
        elif own.ndim == 3:
            module, _, last = name.rpartition(".")
            yield from ((f"{module}.{i}.{last}.weight", x.T) for i, x in enumerate(own))
        else:
            yield f"{name}.weight", own if path in BY_WORD else own.T


def _on_host(x: Any) -> np.ndarray:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def _write_tensors(folder: pathlib.Path, tensors: Iterable[Tensor]) -> None:
    files, size = dict[str, str](), 0

    def file_of(tensor: Tensor) -> str:
        nonlocal size
        number, size = size // FILE_BYTES + 1, size + tensor[1].nbytes
        return files.setdefault(tensor[0], f"model-{number:05}.safetensors")

    for file, own in itertools.groupby(tensors, file_of):
        contents = {key: np.ascontiguousarray(x) for key, x in own}
        safetensors.numpy.save_file(contents, folder / file, {"format": "pt"})
    if len({*files.values()}) == 1:
        (folder / file).rename(folder / SINGLE)
    else:
        _write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": files})


def _write_json(path: pathlib.Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
