"""Code that was written for release 7a51023 keeps working.

`released/signatures.json` describes that release's public interface, and `released/manual` holds
its examples. Neither changes when the interface grows. To describe a later release, run this file
as a script at that release.
"""

import argparse
import ast
import contextlib
import dataclasses
import enum
import importlib
import inspect
import json
import pathlib
import runpy
from unittest import mock

import jax.numpy as jnp
import pytest
from manual import run_examples

import jaxgdn

RELEASED = pathlib.Path(__file__).parent / "released"
MODULES = "jaxgdn", "jaxgdn.sharding", "jaxgdn.torch"


class Source(str):
    """A default value that prints as it is written."""

    __repr__ = str.__str__


def signature_of(function):
    """As source text, without annotations."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and isinstance(default, type):
            default = Source(default.__name__)
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def describe_class(name, cls):
    if issubclass(cls, enum.Enum):
        return {name: "enum"} | {f"{name}.{member.name}": repr(member.value) for member in cls}
    if issubclass(cls, Warning):
        return {name: "UserWarning" if issubclass(cls, UserWarning) else "Warning"}
    # A dispatcher may bind its methods when it is constructed.
    owner = cls() if issubclass(cls, jaxgdn.Dispatcher) else cls
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    members = {key: getattr(owner, key) for key in dir(owner) if not key.startswith("_")}
    return {name: signature_of(cls)} | {
        f"{name}.{key}": signature_of(value) if callable(value) else "attribute"
        for key, value in (members | dict.fromkeys(fields)).items()
    }


def describe_module(name):
    module, described = importlib.import_module(name), {}
    for key in module.__all__:
        value = getattr(module, key)
        if inspect.isclass(value):
            described |= describe_class(f"{name}.{key}", value)
        else:
            described[f"{name}.{key}"] = signature_of(value) if callable(value) else "attribute"
    return described


def command_parser():
    """The parser of `python -m jaxgdn` on a host with 16 cores, stopped before it parses."""
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
        ) as parse,
        mock.patch("os.cpu_count", return_value=16),
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("jaxgdn", run_name="__main__")
    return parse.call_args.args[0]


def describe_command(name, parser):
    required = [a for a in parser._actions if a.required and a.nargs != "*"]
    described = {name: f"requires {[action.metavar or action.dest for action in required]}"}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, child in action.choices.items():
                described |= describe_command(f"{name} {command}", child)
            continue
        takes = f"takes {1 if action.nargs is None else action.nargs}"
        repeats = ", repeats" * isinstance(action, argparse._AppendAction)
        default = "" if action.nargs == 0 else f", default {action.default!r}"
        for flag in action.option_strings or [action.metavar or action.dest]:
            described[f"{name} {flag}"] = takes + repeats + default
    return described


def describe(part):
    return describe_command("jaxgdn", command_parser()) if part == "cli" else describe_module(part)


def parameters_of(signature):
    """Positional parameters, keyword-only ones and stars. A parameter is a name and a default."""
    args = ast.parse(f"def f{signature}: ...").body[0].args
    names = [f"{arg.arg}/" for arg in args.posonlyargs] + [arg.arg for arg in args.args]
    defaults = [None] * (len(names) - len(args.defaults)) + args.defaults

    def pairs(names, defaults):
        return [(n, d and ast.unparse(d)) for n, d in zip(names, defaults, strict=True)]

    keywords = pairs([arg.arg for arg in args.kwonlyargs], args.kw_defaults)
    stars = {star for star, arg in (("*", args.vararg), ("**", args.kwarg)) if arg}
    return pairs(names, defaults), keywords, stars


def is_compatible(old, new):
    """Whether `new` is `old`, with perhaps more keyword or trailing parameters with defaults."""
    if not (old.startswith("(") and new.startswith("(")):
        return old == new
    positional, keywords, stars = parameters_of(old)
    new_positional, new_keywords, new_stars = parameters_of(new)
    trailing = new_positional[len(positional) :]
    added = trailing + [pair for pair in new_keywords if pair not in keywords]
    return (
        new_positional[: len(positional)] == positional
        and [pair for pair in new_keywords if pair in keywords] == keywords
        and all(default is not None for _, default in added)
        and stars <= new_stars
        and not (trailing and "*" in stars)
    )


def breaks(released, current):
    return [
        f"{name} was {old}, and is {current.get(name, 'gone')}"
        for name, old in released.items()
        if name not in current or not is_compatible(old, current[name])
    ]


@pytest.mark.parametrize("part", [*MODULES, "cli"])
def test_the_released_signatures_hold(part):
    if part == "jaxgdn.torch":
        pytest.importorskip("torch")
    released = json.loads((RELEASED / "signatures.json").read_text())[part]
    assert released and breaks(released, describe(part)) == []


def test_the_released_benchmark_suites_exist(capsys):
    with pytest.raises(SystemExit, match="0"):
        command_parser().parse_args(["bench", "--help"])
    words = capsys.readouterr().out.replace(",", " ").split()
    assert {"decode", "replay", "verify", "prefill", "layer", "moe"} <= set(words)


def test_named_results_keep_their_fields():
    """Callers unpack these tuples, so a new field would be a break too."""
    layout = jaxgdn.RaggedVerifyLayout.from_verify_lens(verify_lens_cpu=[1], grid=[1])
    geometry = jaxgdn.build_ragged_target_verify_geometry(seq_lens=jnp.ones(1), layout=layout)
    plan = jaxgdn.plan_verify("compact", layout, num_draft_tokens=1)
    routed = jaxgdn.route(jnp.zeros((1, 4)), 2, backend="xla")
    assert geometry._fields == (
        "cache_seqlens_int32",
        "cu_seqlens_q",
        "cu_seqlens_k",
        "max_seq_len_q",
    )
    assert plan._fields == ("cu_seqlens", "max_accepted")
    assert routed._fields == ("topk_weights", "topk_ids", "expert_offsets", "src2dst")
    assert jaxgdn.Dispatcher().explain("decode")._fields == ("backend", "reason")


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("(x, y=1, *, a, b=2)", True),
        ("(x, y=1, z=None, *, a, b=2)", True),
        ("(x, y=1, *, c=3, a, b=2, **more)", True),
        ("(w, y=1, *, a, b=2)", False),
        ("(x, z=None, y=1, *, a, b=2)", False),
        ("(x, y=1.0, *, a, b=2)", False),
        ("(x, y, *, a, b=2)", False),
        ("(x, *, y=1, a, b=2)", False),
        ("(x, /, y=1, *, a, b=2)", False),
        ("(x, y=1, *, a)", False),
        ("(x, y=1, *, a, b=3)", False),
        ("(x, y=1, *, a, b=2, c)", False),
        ("attribute", False),
    ],
)
def test_additions_pass_and_breaks_fail(new, compatible):
    found = breaks({"f": "(x, y=1, *, a, b=2)"}, {"f": new, "added": "(x)"})
    assert len(found) == (0 if compatible else 1)


def test_a_name_that_is_gone_is_a_break():
    assert breaks({"f": "()"}, {"g": "()"}) == ["f was (), and is gone"]


#: For each released page, what holds of its variables once its examples have run.
OUTCOMES = {
    "readme": lambda v: v["out"].shape == (2, 1, 32, 128) and v["pool"][5].any(),
    "backends": lambda v: v["dispatcher"].deterministic,
    "errors": lambda v: v["cache"].ring_length == 16,
    "models": lambda v: v["routed"].shape == (14, 64) and v["patched"].shape == (1, 8),
    "serving": lambda v: v["outs"].shape == (3, 2, 1, 4, 128) and jnp.isfinite(v["out"]).all(),
    "sglang": lambda v: v["out"][0].any() and not v["pool"][:3].any(),
    "sharding": lambda v: v["y"].shape == (4, 64),
}


@pytest.mark.parametrize("page", sorted(RELEASED.glob("manual/*.md")), ids=lambda page: page.stem)
def test_the_released_examples_run(page):
    variables, unchecked = run_examples(page, compare_output=False)
    assert unchecked == [] and OUTCOMES[page.stem](variables)


if __name__ == "__main__":
    print(json.dumps({part: describe(part) for part in (*MODULES, "cli")}, indent=2))
