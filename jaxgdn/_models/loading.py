"""Reads a whole model from a folder, or from the Hugging Face Hub."""

import dataclasses
import os
import pathlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm import tqdm

from jaxgdn._core import contracts
from jaxgdn._core.contracts import Arg, require
from jaxgdn._models import adapters, quantised
from jaxgdn._models.architecture import Architecture
from jaxgdn._models.blocks import Weights
from jaxgdn._models.folder import ADAPTER_CONFIG, Folder
from jaxgdn._models.layer import Layer
from jaxgdn._models.outline import BY_WORD, assemble
from jaxgdn._models.weights import BESIDE_A_WEIGHT, read_layer, root_of

#: The files of a model on the Hub that are of use here.
WANTED = ["*.json", "*.jinja", "*.txt", "*.model", "*.safetensors"]
#: What OLMo-Hybrid's folders may call two norms.
ALIASES = {
    "input_layernorm": "attention_layer_norm",
    "post_attention_layernorm": "feedforward_layer_norm",
}
#: Tensors in a layer that a model without quantised activations has no use for.
UNUSED = *BESIDE_A_WEIGHT, "k_scale", "v_scale", "inv_freq"
#: The keys that a model with images may keep outside its `text_config`.
OUTER = "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"


def find(name: str | os.PathLike[str]) -> pathlib.Path:
    """A folder, which for a name on the Hub is downloaded."""
    if (path := pathlib.Path(name).expanduser()).is_dir():
        return path
    require(isinstance(name, str) and not path.exists(), f"{name} is not a folder", OSError)
    try:
        import huggingface_hub

        return pathlib.Path(huggingface_hub.snapshot_download(str(name), allow_patterns=WANTED))
    except ImportError:
        cause = "to download it takes `pip install 'jaxgdn[generate]'`"
    except Exception as error:  # Its errors have no common class.
        cause = f"the Hub did not give it: {error}"
    raise OSError(f"{name} is not a folder, and {cause}")


def read_config(folder: Folder) -> tuple[dict[str, Any], Architecture]:
    """That of the language model alone."""
    outer = {key: x for key in OUTER if (x := folder.config.get(key)) is not None}
    config = {"model_type": folder.config.get("model_type")} | folder.text_config | outer
    try:
        return config, Architecture.of(config)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder.config_file}: {error}") from None


def read_weights(
    folder: Folder, architecture: Architecture, dtype: DTypeLike | None, mesh: Mesh | None
) -> Weights:
    message = f"{folder.path} has an {ADAPTER_CONFIG}: {adapters.MERGE_FIRST}"
    require(not os.path.lexists(folder.path / ADAPTER_CONFIG), message)
    reader = _Reader(folder, root_of(folder, architecture.linear.family), dtype)
    has_drafter = "mtp.fc.weight" in folder.files
    count = len(architecture.layers) + has_drafter
    with tqdm(desc="Loading", total=count, unit="layer", disable=None, leave=False) as progress:
        weights = assemble(
            architecture,
            reader.tensor,
            lambda index: Layer(**read_layer(folder, index, reader.dtype)),
            is_tied=reader.find_embedding(),
            has_drafter=has_drafter,
            mesh=mesh,
            on_block=progress.update,
        )
    reader.refuse_unread(architecture)
    return weights


@dataclasses.dataclass
class _Reader:
    folder: Folder
    #: What the names of the embedding and of the layers start with.
    root: str
    dtype: Any
    #: The stored name of each of `BY_WORD`.
    by_word: dict[str, str] = dataclasses.field(default_factory=dict)
    read: set[str] = dataclasses.field(default_factory=set)
    #: Of the experts' joined gates and values, the half that has not been asked for yet.
    halves: dict[tuple[str, str], np.ndarray] = dataclasses.field(default_factory=dict)

    def find_embedding(self) -> bool:
        """Returns whether it is the output head too. A stored head that differs is kept apart."""
        heads = [f"{root}lm_head.weight" for root in ("", "language_model.")]
        head = next(filter(self.folder.holds, heads), heads[0])
        names, is_tied = [f"{self.root}embed_tokens.weight", head], False
        if self.folder.setting("tie_word_embeddings"):
            held, read = [*filter(self.folder.holds, names)] or names[:1], self.folder.read
            is_tied = len(held) == 1 or np.array_equal(read(held[0]), read(held[1]))
            names[0] = held[0]
        self.by_word = dict(zip(BY_WORD, names, strict=True))
        if self.dtype is None:
            self.dtype = quantised.dtype_of(self.folder, names[0])
        return is_tied

    def tensor(self, path: str, shape: tuple[int, ...]) -> np.ndarray:
        if path in BY_WORD:
            return self._stored(self.by_word[path], shape)
        module, _, name = (path if path.startswith("mtp.") else self.root + path).rpartition(".")
        if len(shape) == 3:
            return self._experts(module, name, shape[0], shape[2], shape[1]).swapaxes(1, 2)
        keys = [f"{module}.{x}.weight".lstrip(".") for x in (name, ALIASES.get(name, name))]
        return self._stored(next(filter(self.folder.files.get, keys), keys[0]), shape[::-1]).T

    def refuse_unread(self, architecture: Architecture) -> None:
        """A bias or a norm that we left out would change the results unseen."""
        drafter = ["mtp.layers.0."] * ("mtp.fc.weight" in self.read)
        own = f"{self.root}layers.", "lm_head.bias", *drafter
        linear = f".{architecture.linear.family.attribute}."
        for key in self.folder.files:
            is_used = key in self.read or linear in key or key.endswith(UNUSED)
            message = (
                f"{self.folder.path} has the tensor `{key}`, which its config does not explain"
            )
            require(is_used or not key.startswith(own), message)

    def _experts(self, module: str, name: str, count: int, *shape: int) -> np.ndarray:
        """Each expert has tensors of its own, or they all share two."""
        if f"{module}.gate_up_proj" not in self.folder.files:
            keys = (f"{module}.{i}.{name}.weight" for i in range(count))
            return np.stack([self._stored(key, shape) for key in keys])
        if name == "down_proj":
            return self._stored(f"{module}.down_proj", (count, *shape))
        if (module, name) not in self.halves:
            both = self._stored(f"{module}.gate_up_proj", (count, 2 * shape[0], shape[1]))
            self.halves[module, "gate_proj"], self.halves[module, "up_proj"] = np.split(both, 2, 1)
        return self.halves.pop((module, name))

    def _stored(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        quantised.refuse_packed(self.folder, key)
        tensor = quantised.read(self.folder, key, jnp.dtype(self.dtype))
        contracts.shape(Arg.of(key, tensor), shape, hint=f", in {self.folder.files[key][0]}")
        self.read.add(key)
        return tensor
