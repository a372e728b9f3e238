"""Widens FP8 weights by their scales, and refuses every other quantisation."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxgdn._core.contracts import require
from jaxgdn._models.folder import Folder

WIDE = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
FLOATS = *WIDE, "F8_E4M3", "F8_E5M2"
#: Scales of these types hold only an exponent, with a bias of 127.
EXPONENTS = "U8", "F8_E8M0"
#: What a weight's scales are called. Despite the first name, both multiply it.
SCALES = "weight_scale_inv", "weight_scale"
#: Tensors that only GPTQ, AWQ, compressed-tensors, bitsandbytes and the like put in a module.
PACKED = "qweight", "weight_packed", "weight.absmax", "weight_zero_point", "scales", "W_q"
#: The blocks that need no mention in the config: DeepSeek's and MXFP8's.
USUAL_BLOCKS = (128, 128), (1, 32)
CANNOT = "quantised layers are not supported, but FP8 is"

Block = tuple[int, int]


def read(folder: Folder, name: str, dtype: DTypeLike | None) -> np.ndarray:
    """The tensor with its scales applied. By default it keeps its `dtype_of`."""
    stored = folder.read(name)
    is_fp8, module = stored.itemsize == 1, name.removesuffix("weight")
    scales = [module + suffix for suffix in SCALES if module + suffix in folder.files]
    missing = f"the tensor `{module + SCALES[0]}` is missing from {folder.path}"
    require(scales or not is_fp8, f"{missing}, and `{name}` is FP8")
    if scales:
        stored = stored.astype(np.float32) * _scales(folder, scales[0], stored.shape)
    return stored.astype(dtype_of(folder, name) if dtype is None else dtype, copy=False)


def refuse_packed(folder: Folder, name: str) -> None:
    """Raises if the tensor is stored in a packed form, under this name or another."""
    for packed in (name.removesuffix("weight") + suffix for suffix in PACKED):
        require(packed not in folder.files, f"{folder.path} has the tensor `{packed}`: {CANNOT}")
    if name in folder.files:
        _stored_type(folder, name, FLOATS)


def _stored_type(folder: Folder, name: str, allowed: tuple[str, ...]) -> str:
    found = folder.stored_type(name)
    message = f"the tensor `{name}` in {folder.files[name][0]} is {found}: {CANNOT}"
    require(found in allowed, message)
    return found


def _scales(folder: Folder, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Broadcastable to `shape`, from one for the tensor, for each row or for each block."""
    is_exponent = _stored_type(folder, name, FLOATS + EXPONENTS) in EXPONENTS
    stored = folder.read(name)
    scales = (stored.view(jnp.float8_e8m0fnu) if is_exponent else stored).astype(np.float32)
    if scales.size == 1:
        return scales.reshape(())
    where = f"the tensor `{name}` in {folder.files[name][0]}"
    require(len(shape) == 2, f"{where} must have one element, got shape {stored.shape}")
    if scales.shape[1::2] == (1, 1):  # ModelOpt keeps the axes within a block.
        scales = scales.reshape(scales.shape[::2])
    if scales.shape in (shape[:1], (shape[0], 1)):
        return scales.reshape(-1, 1)

    def grid(block: Block) -> tuple[int, ...]:
        return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))

    # The shapes do not give the block, since the last one may be cut short.
    named = [*dict.fromkeys(_named_blocks(folder, folder.setting("quantization_config")))]
    fitting = [block for block in named if grid(block) == scales.shape]
    require(len(fitting) < 2, f"{where} fits each of the blocks {fitting} in {folder.config_file}")
    fitting = fitting or [block for block in USUAL_BLOCKS if grid(block) == scales.shape]
    block = (*fitting, *named, *USUAL_BLOCKS)[0]
    needs = f"{where} must have shape {grid(block)}, for blocks of {block} in {shape}"
    require(fitting, f"{needs}; got {stored.shape}")
    return scales[np.ix_(np.arange(shape[0]) // block[0], np.arange(shape[1]) // block[1])]


def _named_blocks(folder: Folder, settings: Any) -> Iterator[Block]:
    """Every size of block in a `quantization_config`, which may have several groups of layers."""
    if not isinstance(settings, dict):
        return
    for key, value in settings.items():
        if key in ("weight_block_size", "block_structure") and value is not None:
            is_pair = isinstance(value, list) and [*map(type, value)] == [int, int]
            message = f"{folder.config_file}: `{key}` must be two sizes above 0, got {value!r}"
            require(is_pair and min(value) > 0, message)
            yield value[0], value[1]
        elif key == "group_size" and isinstance(value, int) and value > 0:  # -1 means a whole row.
            yield 1, value
        elif not key.endswith("activations"):
            yield from _named_blocks(folder, value)


def dtype_of(folder: Folder, name: str) -> Any:
    """The stored one, or for FP8 that of the model."""
    if (stored := folder.stored_type(name)) in WIDE:
        return jnp.dtype(WIDE[stored])
    named = folder.setting("dtype") or folder.setting("torch_dtype")
    return jnp.dtype(named if named in ("float16", "float32") else "bfloat16")
