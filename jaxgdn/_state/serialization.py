"""How `jax.export` and Flax store our pytrees.

This is a stored format, which every later release must open: the names of the types, the names and
the order of their children, and the JSON object that holds their static data.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxgdn._core.contracts import require

try:
    from flax import serialization as flax
except Exception:  # It is optional, and one that does not fit this JAX can fail in any way.
    flax = None  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True)
class Format:
    """That of the pytree node `kind`.

    `static` names the entries of its static data, in their order. `added` has the defaults of the
    entries that came after the first release. They are stored only where they differ, and a node
    that was stored with no static data takes that of Flax's target. `readers` turn some entries
    from JSON into their own types. For Flax, the node must be a registered dataclass. It
    restores the `optional` arrays that were saved, whichever the target has, and `build` then
    takes the place of `kind`.
    """

    kind: type
    name: str
    static: tuple[str, ...] = ()
    added: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    readers: Mapping[str, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)
    optional: tuple[str, ...] = ()
    build: Callable[..., Any] | None = None

    def register(self, *, with_flax: bool = True) -> None:
        jax.export.register_pytree_node_serialization(
            self.kind,
            serialized_name=self.name,
            serialize_auxdata=lambda values: self._dump(values).encode(),
            deserialize_auxdata=self._load,
        )
        if flax and with_flax:
            flax.register_serialization_state(self.kind, self._save, self._restore)

    def _dump(self, values: Sequence[Any]) -> str:
        pairs = zip(self.static, values, strict=True)
        stored = {key: x for key, x in pairs if not self._is_default(key, x)}
        return json.dumps(stored, default=lambda x: x.item())

    def _is_default(self, key: str, value: Any) -> bool:
        return (
            key in self.added and type(value) is type(self.added[key]) and value == self.added[key]
        )

    def _load(self, text: str | bytes) -> tuple[Any, ...]:
        stored = {key: self.readers.get(key, lambda x: x)(x) for key, x in json.loads(text).items()}
        values = {**self.added, **stored}
        return tuple(values[key] for key in self.static)

    def _save(self, node: Any) -> dict[str, Any]:
        children, values = _flatten(node)
        saved = {key: flax.to_state_dict(child) for key, child in children.items()}
        return saved if (static := self._dump(values)) == "{}" else saved | {"static": static}

    def _restore(self, target: Any, saved: Any) -> Any:
        children, values = _flatten(target)
        names = [x.name for x in dataclasses.fields(target) if x.name not in children]
        children = {key: x for key, x in children.items() if key not in self.optional}
        children |= {key: None for key in self.optional if isinstance(saved, dict) and key in saved}
        given = isinstance(saved, dict) and "static" in saved and self.static
        keys = [*children, "static"] if given or set(self.static) - set(self.added) else [*children]
        wrong = f"the saved data at {flax.current_path()!r} does not fit the target's {self.name}"
        require(isinstance(saved, dict) and set(saved) == set(keys), f"{wrong}, which has {keys}")
        for key in (key for key, x in children.items() if isinstance(x, tuple)):
            require(isinstance(saved[key], dict), f"{wrong}, whose `{key}` is a tuple")
        found = {key: flax.from_state_dict(x, saved[key], key) for key, x in children.items()}
        for key, child in found.items():
            require(not isinstance(child, dict), f"{wrong}, whose `{key}` is an array")
        values = self._load(saved["static"]) if given else values
        return (self.build or self.kind)(**found, **dict(zip(names, values, strict=True)))


def _flatten(node: Any) -> tuple[dict[str, Any], Any]:
    """A node's children by name, and its static data."""
    tree: Any
    children, tree = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    _, values = tree.node_data()
    return {key.name: child for (key,), child in children}, values
