"""Reads one linear-attention layer from a Hugging Face safetensors folder."""

import json
import os
import pathlib
from typing import Any

import numpy as np
import safetensors

from jaxgdn._core import contracts
from jaxgdn._core.contracts import Arg
from pallas_kernels.spec import Heads

SIZES = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
)


def read_layer(
    folder: str | os.PathLike[str], index: int
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays of a `Layer` by field, and its static fields."""
    folder = pathlib.Path(folder)
    config = _config(folder)
    heads, hidden = Heads(*(config[name] for name in SIZES)), config["hidden_size"]
    files, prefix = _locate(folder, index)

    def read(name: str, *shape: int) -> np.ndarray:
        key = prefix + name
        contracts.require(key in files, f"the tensor `{key}` is missing from {folder}")
        if not files[key].exists():
            raise FileNotFoundError(
                f"the tensor `{key}` should be in {files[key]}, which is missing"
            )
        with safetensors.safe_open(files[key], "numpy") as file:
            stored = file.get_slice(key)
            contracts.shape(Arg(key, tuple(stored.get_shape()), "float32"), shape)
            message = (
                f"the tensor `{key}` is {stored.get_dtype()}: quantised layers are not supported"
            )
            contracts.require(stored.get_dtype() in ("BF16", "F16", "F32"), message)
            return file.get_tensor(key)

    values, taps = heads.HV * heads.V, config["linear_conv_kernel_dim"]
    if prefix + "in_proj_qkvz.weight" in files or config.get("model_type") == "qwen3_next":
        # Qwen3-Next stores its projections key head by key head.
        group = heads.group * heads.V
        qkvz = read("in_proj_qkvz.weight", heads.width + values, hidden)
        *parts, z = _by_kind(qkvz, heads.K, heads.K, group, group)
        qkv = np.concatenate(parts)
        b, a = _by_kind(read("in_proj_ba.weight", 2 * heads.HV, hidden), heads.group, heads.group)
    else:
        rows = {"qkv": heads.width, "z": values, "a": heads.HV, "b": heads.HV}
        qkv, z, a, b = (read(f"in_proj_{name}.weight", n, hidden) for name, n in rows.items())
    arrays = {
        "qkv_proj": qkv.T,
        "z_proj": z.T,
        "a_proj": a.T,
        "b_proj": b.T,
        "conv_weight": read("conv1d.weight", heads.width, 1, taps)[:, 0],
        "A_log": read("A_log", heads.HV),
        "dt_bias": read("dt_bias", heads.HV),
        "norm_weight": read("norm.weight", heads.V),
        "out_proj": read("out_proj.weight", hidden, values).T,
    }
    return arrays, {"key_size": heads.K, "eps": config.get("rms_norm_eps", 1e-6)}


def _config(folder: pathlib.Path) -> dict[str, Any]:
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    for name in (*SIZES, "hidden_size", "linear_conv_kernel_dim"):
        message = (
            f"{folder / 'config.json'} has no `{name}`: it is not a Qwen3-Next or Qwen3.5 config"
        )
        contracts.require(name in config, message)
    activation = config.get("hidden_act", "silu")
    contracts.require(
        activation in ("silu", "swish"), f"`hidden_act` must be silu, got {activation!r}"
    )
    return config


def _locate(folder: pathlib.Path, index: int) -> tuple[dict[str, pathlib.Path], str]:
    """Each tensor's file, and what the names of this layer's tensors start with."""
    listing, files = folder / "model.safetensors.index.json", {}
    if listing.exists():
        files = {
            k: folder / name for k, name in json.loads(listing.read_text())["weight_map"].items()
        }
    else:
        for path in sorted(folder.glob("*.safetensors")):
            with safetensors.safe_open(path, "numpy") as file:
                files |= dict.fromkeys(file.keys(), path)
    if not files:
        raise FileNotFoundError(f"`folder` has no .safetensors file: {folder}")
    marker = f".layers.{index}.linear_attn."
    for key in sorted(files, key=lambda key: key.startswith("mtp.")):
        before, found, _ = f".{key}".partition(marker)
        if found:
            return files, (before + found)[1:]
    raise ValueError(
        f"{folder} has no tensors named `layers.{index}.linear_attn.*`: "
        f"`index` = {index} is past the end, or a full-attention layer"
    )


def _by_kind(weight: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """Splits rows that repeat the pattern `sizes` into one matrix for each entry of it."""
    repeats = weight.reshape(-1, sum(sizes), weight.shape[1])
    parts = np.split(repeats, np.cumsum(sizes)[:-1], axis=1)
    return [part.reshape(-1, weight.shape[1]) for part in parts]
