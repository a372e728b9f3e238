"""Merges a LoRA adapter that lies beside a model's weights, as `from_pretrained` applies it."""

import os
import pathlib
import re
from typing import Any

import numpy as np

from jaxgdn._core import contracts
from jaxgdn._core.contracts import Arg, require
from jaxgdn._models.configs import number
from jaxgdn._models.families import Family
from jaxgdn._models.folder import ADAPTER_CONFIG, Tensors, read_json

MERGE_FIRST = "merge it with PEFT's merge_and_unload, or move it out of the folder"
#: The settings that `_scale` and `_adapted` read.
HONOURED = "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"
#: These describe the adapter, its training, or which modules have tensors in its file.
HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("inference_mode", "lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
    *("target_modules", "exclude_modules", "target_parameters", "modules_to_save", "bias"),
    *("layers_to_transform", "layers_pattern", "trainable_token_indices", "ensure_weight_tying"),
)
#: The values that we serve. Other initialisations, such as PiSSA, also change the base weights.
SERVED = {"peft_type": ("LORA",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
LORA = "lora_A.weight", "lora_B.weight", "lora_magnitude_vector"


def merged(
    folder: pathlib.Path, family: Family, index: int, base: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Those of the layer's tensors `base` that the folder's adapter changes, if it has one."""
    config_file, file = folder / ADAPTER_CONFIG, folder / "adapter_model.safetensors"
    if not os.path.lexists(config_file):
        return {}
    config = _read_config(config_file)
    message = f"{folder} has an {ADAPTER_CONFIG} and no {file.name}: {MERGE_FIRST}"
    require(file.exists(), message, FileNotFoundError)
    tensors = Tensors(file, [file])
    within = re.compile(rf"(?:^|\.)layers\.{index}\.(?:{'|'.join(family.attributes)})\.(.*)")
    names = {key: family.usual_name(x[1]) for key in tensors.files if (x := within.search(key))}
    unused, changed = {name: key for key, name in names.items()}, {}
    require(len(unused) == len(names), f"{file} has more than one layer {index}: {MERGE_FIRST}")

    for name, weight in base.items():
        if name in unused:  # One of `modules_to_save`, which replaces the model's own.
            changed[name] = _read(tensors, unused.pop(name), weight.shape).astype(weight.dtype)
        elif key := unused.get(name.removesuffix("weight") + LORA[0]):
            stem = key.removesuffix(LORA[0])
            try:
                rank, scale = _scale(config, stem.removeprefix("base_model.model.")[:-1])
            except (TypeError, ValueError, re.error) as error:
                raise ValueError(f"{config_file}: {error}") from None
            parts = LORA if config.get("use_dora") else LORA[:2]
            require(weight.ndim == 2, f"{file} adapts no matrix with `{key}`: {MERGE_FIRST}")
            shapes = (rank, weight.shape[1]), (len(weight), rank), weight.shape[:1]
            factors = [_read(tensors, stem + x, y) for x, y in zip(parts, shapes, strict=False)]
            changed[name] = _adapted(weight, scale, *factors)
            for part in parts:
                del unused[name.removesuffix("weight") + part]
    unknown = ", ".join(f"`{key}`" for key in unused.values())
    require(not unused, f"{file} has tensors that cannot be merged, {unknown}: {MERGE_FIRST}")
    return changed


def _read_config(path: pathlib.Path) -> dict[str, Any]:
    """Raises for a setting that is on, and that would make the adapter more than a LoRA."""
    config = read_json(path)
    for key, value in config.items():
        known = not value or key in (*HONOURED, *HARMLESS) or value in SERVED.get(key, ())
        require(known, f"{path} has `{key}` = {value!r}, which cannot be merged: {MERGE_FIRST}")
    return config


def _scale(config: dict[str, Any], module: str) -> tuple[int, float]:
    """The rank of a module's update, and what multiplies the update."""

    def setting(key: str, exceptions: str) -> tuple[str, Any]:
        for pattern, value in dict(config.get(exceptions) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return exceptions, value
        return key, config.get(key)

    rank = contracts.count(*setting("r", "rank_pattern"))
    alpha = number(*setting("lora_alpha", "alpha_pattern"))
    return rank, alpha / (rank**0.5 if config.get("use_rslora") else rank)


def _read(tensors: Tensors, key: str, shape: tuple[int, ...]) -> np.ndarray:
    tensor = tensors.read(key)
    contracts.shape(Arg.of(key, tensor), shape, hint=f", in {tensors.path}")
    return tensor.astype(np.float32)


def _adapted(
    weight: np.ndarray, scale: float, A: np.ndarray, B: np.ndarray, norms: np.ndarray | None = None
) -> np.ndarray:
    """DoRA has `norms`, which are the lengths that the rows end up with."""
    new = weight.astype(np.float32) + scale * B @ A
    if norms is not None:
        new *= (norms / np.linalg.norm(new, axis=1))[:, None]
    return new.astype(weight.dtype)
