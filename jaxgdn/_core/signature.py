"""Reads what an operation takes from the annotations of its contract."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pallas_kernels.spec import OPTIONAL, POOL_AXES, InPlace, Operand


class Field(NamedTuple):
    """One array or one option. A bundle, which is a NamedTuple, has one for each of its own."""

    name: str
    kind: Any
    optional: bool
    #: None for an option.
    operand: Any
    updated: bool

    @property
    def first_axis(self) -> str:
        return self.operand.axes.split()[0].removesuffix("+1")

    @property
    def varies(self) -> bool:
        """Whether the first axis is one whose size varies from call to call."""
        return self.first_axis in ("tokens", "rows", "routes", "chunks")

    @property
    def role(self) -> str:
        return self.operand.role

    @property
    def is_pool(self) -> bool:
        return self.first_axis in POOL_AXES


class Parameter(NamedTuple):
    name: str
    bundle: Any
    optional: bool
    fields: list[Field]


class Signature:
    """Operands are a contract's positional parameters, and options its keyword-only ones."""

    def __init__(self, contract: Callable[..., Any]) -> None:
        self.parameters = [
            _parameter(name, given.annotation)
            for name, given in inspect.signature(contract).parameters.items()
        ]
        self.fields = [field for parameter in self.parameters for field in parameter.fields]
        self.operands = [field for field in self.fields if field.operand]
        self.options = [p.name for p in self.parameters if not p.fields[0].operand]
        #: The places of the parameters that hold an update.
        self.updated = [
            i for i, p in enumerate(self.parameters) if any(x.updated for x in p.fields)
        ]
        self.result_count = len(typing.get_args(contract.__annotations__["return"]))
        self._defaults = contract.__kwdefaults__ or {}
        self._widths = [len(p.fields) if p.bundle else 0 for p in self.parameters]

    def flatten(self, operands: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
        """A value for each of `fields`. An option that is left out has the contract's default."""
        flat: list[Any] = []
        values = [*operands]
        for name in self.options:
            values.append(options[name] if name in options else self._defaults[name])
        assert len(values) == len(self._widths)
        for value, width in zip(values, self._widths):  # noqa: B905 (a keyword slows every call)
            if not width:
                flat.append(value)
            else:
                flat.extend((None,) * width if value is None else value)
        return flat

    def unflatten(self, flat: Sequence[Any]) -> dict[str, Any]:
        """The arguments by name, for the contract or for a backend."""
        arguments, rest = {}, iter(flat)
        for name, bundle, optional, fields in self.parameters:
            values = [next(rest) for _ in fields]
            absent = optional and all(value is None for value in values)
            arguments[name] = bundle(*values) if bundle and not absent else values[0]
        return arguments

    def describe(self, flat: Sequence[Any], how: Callable[[str, Any], Any]) -> list[Any]:
        """`how(name, value)` for each operand, or None for an optional one that was left out."""
        return [
            None if x is None and field.optional else how(field.name, x)
            for field, x in zip(self.operands, flat, strict=False)
        ]

    def arguments(self, flat: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The operands and the options, as a contract or a backend takes them."""
        arguments = self.unflatten(flat)
        options = {name: arguments.pop(name) for name in self.options}
        return list(arguments.values()), options

    def call(self, function: Callable[..., Any], flat: Sequence[Any]) -> Any:
        operands, options = self.arguments(flat)
        return function(*operands, **options)


def _parameter(name: str, hint: Any) -> Parameter:
    whole = _field(name, hint)
    if not hasattr(whole.kind, "_fields"):
        return Parameter(name, None, whole.optional, [whole])
    fields = [
        x._replace(optional=x.optional or whole.optional, updated=x.updated or whole.updated)
        for x in (_field(*item) for item in whole.kind.__annotations__.items())
    ]
    return Parameter(name, whole.kind, whole.optional, fields)


def _field(name: str, hint: Any) -> Field:
    optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
    hint = typing.get_args(hint)[0] if optional else hint
    kind, *marks = typing.get_args(hint) if typing.get_origin(hint) is Annotated else [hint]
    operand = next((mark for mark in marks if isinstance(mark, Operand)), None)
    return Field(name, kind, optional or OPTIONAL in marks, operand, InPlace in marks)
