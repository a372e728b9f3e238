"""Reads one linear-attention layer from a model's folder."""

import re
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxgdn._core import contracts
from jaxgdn._core.contracts import Arg, require
from jaxgdn._models import adapters, quantised
from jaxgdn._models.configs import Settings, read_settings
from jaxgdn._models.families import Family
from jaxgdn._models.folder import Folder

#: What the names of a model's own layers start with, unlike those of a drafter beside it.
ROOTS = "", "model.", "model.language_model.", "language_model.", "language_model.model."
#: FP8 releases also have scales for activations, which we do not quantise.
BESIDE_A_WEIGHT = *quantised.SCALES, "activation_scale", "input_scale"
CONVS = "q_conv1d", "k_conv1d", "v_conv1d"

#: None stands for any size.
Shape = tuple[int | None, ...]


def read_layer(folder: Folder, index: int, dtype: DTypeLike | None) -> dict[str, Any]:
    """The fields of a `Layer`, with NumPy arrays."""
    model_type = folder.config.get("model_type", "qwen3_5")
    try:
        settings = read_settings({"model_type": model_type} | folder.text_config)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder.config_file}: {error}") from None
    family, heads = settings.family, settings.heads
    prefix = _prefix(folder, family, index)
    tensors = _read_tensors(folder, prefix, settings, dtype)
    tensors |= adapters.merged(folder.path, family, index, tensors)

    def joined(modules: tuple[str, ...]) -> np.ndarray:
        return np.concatenate([tensors[f"{module}.weight"] for module in modules])

    def stages(modules: tuple[str, ...]) -> Any:
        weights = tuple(tensors[f"{module}.weight"].T for module in modules)
        return weights if len(weights) > 1 else weights[0]

    conv = tensors["conv1d.weight"][:, 0]
    needs = f"the tensors `{prefix}*conv1d.weight` in {folder.path} must have {heads.width} rows"
    require(len(conv) == heads.width, f"{needs} in all, got {len(conv)}")
    qkv, b = joined(family.qkv), joined((family.b,))
    if family.interleaved:
        values = heads.group * heads.V
        *parts, z = _by_kind(qkv, heads.K, heads.K, values, values)
        qkv, (b, a) = np.concatenate(parts), _by_kind(b, heads.group, heads.group)
        z, a = z.T, a.T
    else:
        z, a = stages(family.z), stages(family.a)
    return family.options | {
        "qkv_proj": qkv.T,
        "z_proj": z,
        "a_proj": a,
        "b_proj": b.T,
        "conv_weight": conv,
        "A_log": tensors["A_log"].ravel()[: heads.HV],
        "dt_bias": tensors["dt_bias"].reshape((heads.HV, heads.K) if heads.kda else heads.HV),
        "norm_weight": tensors[f"{family.norm}.weight"],
        "out_proj": stages((family.out,)),
        "key_size": heads.K,
    }


def stored_layer(layer: Any, settings: Settings) -> dict[str, np.ndarray]:
    """The reverse, for a GDN `Layer` on the host: its tensors by their names within the layer."""
    family, heads = settings.family, settings.heads
    keys, conv = [heads.H * heads.K, 2 * heads.H * heads.K], layer.conv_weight[:, None]
    qkv, z, a, b = (x.T for x in (layer.qkv_proj, layer.z_proj, layer.a_proj, layer.b_proj))
    weights = {family.norm: layer.norm_weight, family.out: layer.out_proj.T}
    if family.interleaved:
        weights[family.qkv[0]] = _by_head(heads.H, *np.split(qkv, keys), z)
        weights |= {family.b: _by_head(heads.H, b, a), "conv1d": conv}
    else:
        is_apart = len(family.qkv) > 1
        weights |= {family.z[0]: z, family.a[0]: a, family.b: b}
        for names, x in ((family.qkv, qkv), (CONVS if is_apart else ("conv1d",), conv)):
            weights.update(zip(names, np.split(x, keys) if is_apart else [x], strict=True))
    tensors = {f"{module}.weight": x for module, x in weights.items()}
    return tensors | {"A_log": layer.A_log, "dt_bias": layer.dt_bias}


def root_of(folder: Folder, family: Family) -> str:
    """What the names of the language model's layers start with."""
    found = filter(None, (re.match(r"(|.*?\.)layers\.\d+\.(\w+)", name) for name in folder.files))
    pairs = {match.groups() for match in found}
    roots = {root for root, _ in pairs if root in ROOTS}
    roots = roots or {root for root, x in pairs if x in family.attributes and "mtp" not in root}
    require(len(roots) < 2, f"{folder.path} has layers under each of {sorted(roots)}: keep one")
    return min(roots, default="")


def _prefix(folder: Folder, family: Family, index: int) -> str:
    """What the names of this layer's tensors start with."""
    root = root_of(folder, family)
    prefixes = [f"{root}layers.{index}.{x}." for x in family.attributes]
    for prefix in prefixes:
        # Full attention may have the same attribute and projections, but has none of these.
        linear = re.compile(rf"{re.escape(prefix)}.*(conv1d|A_log|dt_bias)")
        if any(map(linear.match, folder.files)):
            return prefix
    raise ValueError(
        f"{folder.path} has no linear-attention tensors named `{prefixes[0]}*`: "
        f"`index` = {index} is past the end, or a full-attention layer"
    )


def _read_tensors(
    folder: Folder, prefix: str, settings: Settings, dtype: DTypeLike | None
) -> dict[str, np.ndarray]:
    """All that lie under `prefix`, by the names of the layer's modules in transformers."""
    family, own = settings.family, [key for key in folder.files if key.startswith(prefix)]
    stored = {family.usual_name(key.removeprefix(prefix)): key for key in own}
    shapes = _shapes(settings, joined_conv=f"{CONVS[0]}.weight" not in stored)
    stack, rows = f"{family.stacked}.weight", {}
    if stack in stored:
        parts = [f"{module}.weight" for module in (*family.qkv, *family.z, family.b, *family.a)]
        rows = {part: shapes.pop(part)[0][0] or 0 for part in parts}
        shapes[stack] = [(sum(rows.values()), settings.hidden_size)]

    keys = {name: stored.get(name, prefix + name) for name in shapes}
    for key in keys.values():
        quantised.refuse_packed(folder, key)
    known = {key.removesuffix("weight") + x for key in keys.values() for x in BESIDE_A_WEIGHT}
    known.update(keys.values())
    unknown = [f"`{key}`" for key in own if key not in known]
    message = f"{folder.path} has tensors that are unknown in this family: {', '.join(unknown)}"
    require(not unknown, message)

    tensors = {}
    for name, key in keys.items():
        tensor = tensors[name] = quantised.read(folder, key, dtype if "." in name else np.float32)
        if tensor.shape not in shapes[name]:
            hint = f", in {folder.files[key][0]}"
            contracts.shape(Arg.of(key, tensor), shapes[name][0], hint=hint)
    if rows:
        ends = np.cumsum([*rows.values()])
        tensors.update(zip(rows, np.split(tensors.pop(stack), ends[:-1]), strict=True))
    if "conv1d.weight" not in tensors:
        tensors["conv1d.weight"] = np.concatenate([tensors.pop(f"{x}.weight") for x in CONVS])
    return tensors


def _shapes(settings: Settings, joined_conv: bool) -> dict[str, list[Shape]]:
    """The layer's tensors, each with the shapes that it is stored in."""
    family, heads, hidden, taps = settings
    HV, values = heads.HV, heads.HV * heads.V
    gates, parts = HV * heads.K if heads.kda else HV, (heads.H * heads.K,) * 2 + (values,)

    def stages(modules: tuple[str, ...], outputs: int) -> dict[str, Shape]:
        sizes = hidden, *[heads.K] * (len(modules) - 1), outputs
        return {module: (sizes[i + 1], sizes[i]) for i, module in enumerate(modules)}

    # `save_pretrained` cuts a conv into equal thirds, even if v is wider than q and k.
    weights: dict[str, Shape] = dict.fromkeys(
        ("conv1d",) if joined_conv else CONVS, (None, 1, taps)
    )
    weights |= {family.norm: (heads.V,), family.out: (hidden, values)}
    if family.interleaved:
        weights |= stages(family.qkv, heads.width + values) | stages((family.b,), 2 * HV)
    else:
        rows = parts if len(family.qkv) > 1 else [heads.width]
        weights |= {module: (n, hidden) for module, n in zip(family.qkv, rows, strict=True)}
        weights |= stages(family.z, values) | stages(family.a, gates) | stages((family.b,), HV)
    # Kimi-K3 pads `A_log` to the size of a head.
    rates: list[Shape] = [(HV,), (1, 1, HV, 1), (max(HV, heads.K),)] if heads.kda else [(HV,)]
    shapes = {f"{module}.weight": [shape] for module, shape in weights.items()}
    return {**shapes, "A_log": rates, "dt_bias": [(gates,)]}


def _by_kind(weight: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """Splits rows that repeat the pattern `sizes` into one matrix for each entry of it."""
    repeats = weight.reshape(-1, sum(sizes), weight.shape[1])
    parts = np.split(repeats, np.cumsum(sizes)[:-1], axis=1)
    return [part.reshape(-1, weight.shape[1]) for part in parts]


def _by_head(heads: int, *parts: np.ndarray) -> np.ndarray:
    """The reverse of `_by_kind`."""
    width = parts[0].shape[1]
    return np.concatenate([x.reshape(heads, -1, width) for x in parts], axis=1).reshape(-1, width)
