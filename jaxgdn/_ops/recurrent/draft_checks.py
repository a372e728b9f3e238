"""The checks of verify and commit, for the ring and for the conv.

A cache does not hold its drafts' parents. So a verify that is checked notes them here, under a
digest of what it wrote, and a commit that finds that digest in its state can check its path.
"""

import collections
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import ndarray

from jaxgdn._core.debug import Check, waiting_check
from jaxgdn._ops import faults
from jaxgdn._ops.recurrent.ring_checks import RING_FAULTS
from pallas_kernels.spec import BRANCH_BIT, DRAFT_START, DRAFTS

#: How many rows of drafts are remembered. The commit of an older one gets fewer checks.
REMEMBERED = 2**17
_notes: collections.OrderedDict[bytes, Any] = collections.OrderedDict()


@Check
def _lengths(cu_seqlens: ndarray, live: ndarray, sizes: faults.Sizes) -> None:
    lengths, most = np.diff(cu_seqlens.clip(0)), sizes["max_draft"]
    message = f"`cu_seqlens` gives row {{row}} {{value}} tokens, more than `max_draft` = {most}"
    faults.forbid(live & (lengths > most), message, lengths)


@Check
def _parents(parents: ndarray, cu_seqlens: ndarray, live: ndarray) -> None:
    lengths, place = np.diff(cu_seqlens.clip(0)), np.arange(parents.shape[1])
    wrong = (parents >= place) & (place > 0) & (place < lengths[:, None])
    message = "`parents` must name earlier drafts, but row {row} is {value}"
    faults.forbid(live & wrong.any(axis=1), message, parents)


@waiting_check
def note_trees(
    deltas: ndarray,
    keys: ndarray,
    cursors: ndarray,
    slots: ndarray,
    live: ndarray,
    parents: ndarray,
) -> None:
    for row in np.flatnonzero(live):
        _note(_records(deltas, keys, cursors, slots, row), parents[row].tolist())


@Check
def note_conv_states(conv_state: ndarray, conv_drafts: ndarray, slots: ndarray, live: Any) -> None:
    for row in np.flatnonzero(live):
        _note(_digest(slots[row], conv_drafts[row]), _digest(conv_state[row]))


@Check
def note_conv_trees(
    conv_state: ndarray, conv_drafts: ndarray, slots: ndarray, live: ndarray, parents: ndarray
) -> None:
    for row in np.flatnonzero(live):
        _note(_digest(slots[row], conv_drafts[row], conv_state[row]), parents[row].tolist())


@waiting_check
def _accepted(accepted: ndarray, cursors: ndarray, live: ndarray) -> None:
    for row, path in _paths(accepted, cursors, live):
        chain = cursors[row, 0, DRAFTS] - _branches(cursors, row)
        skips = any(i != node < chain for i, node in enumerate(path))
        if skips or (accepted.ndim == 1 and len(path) > chain):
            _refuse_path(accepted, row, f"only the first {chain} of which form a chain")


@waiting_check
def _path(
    deltas: ndarray, keys: ndarray, cursors: ndarray, slots: ndarray, live: Any, accepted: ndarray
) -> None:
    for row, path in _paths(accepted, cursors, live):
        if _branches(cursors, row):
            _follow(_records(deltas, keys, cursors, slots, row), path, accepted, row)


@Check
def _conv_path(
    conv_state: Any, conv_drafts: Any, cursors: Any, slots: Any, live: Any, accepted: Any
) -> None:
    for row, path in _paths(accepted, cursors, live):
        now = _digest(conv_state[row])
        if path and _notes.get(_digest(slots[row], conv_drafts[row]), now) != now:
            raise ValueError(
                f"`conv_state` has changed since its drafts were verified, in row {row}: "
                "call conv_commit once for each conv_verify"
            )
        if _branches(cursors, row):
            _follow(_digest(slots[row], conv_drafts[row], conv_state[row]), path, accepted, row)


VERIFY_FAULTS = *RING_FAULTS, _lengths, _parents
COMMIT_FAULTS = *RING_FAULTS, _accepted, _path, _conv_path


def _paths(accepted: ndarray, cursors: ndarray, live: ndarray) -> Iterator[tuple[int, list[int]]]:
    """Each live row, and the places of its accepted drafts."""
    for row in map(int, np.flatnonzero(live)):
        given, drafts = accepted[row], cursors[row, 0, DRAFTS]
        if accepted.ndim == 1:
            path, valid = list(range(min(given, drafts))), 0 <= given <= drafts
        else:
            path = given[: (given >= 0).sum()].tolist()
            valid = (np.diff([-1, *path, drafts]) > 0).all()
        if not valid:
            raise ValueError(
                f"`accepted` is {given.tolist()} in row {row}, which is not within that row's "
                f"verified drafts: {drafts} await a commit. conv_commit comes before commit"
            )
        yield row, path


def _follow(digest: bytes, path: list[int], accepted: ndarray, row: int) -> None:
    parents = _notes.get(digest)
    if parents and [max(parents[i], -1) if i else -1 for i in path] != [-1, *path][:-1]:
        _refuse_path(accepted, row, f"whose parents are {parents}")


def _refuse_path(accepted: ndarray, row: int, drafts: str) -> None:
    raise ValueError(
        f"`accepted` is {accepted[row].tolist()} in row {row}, which is no path from a root "
        f"through the drafts that were verified, {drafts}"
    )


def _branches(cursors: ndarray, row: int) -> int:
    return min(cursors[row, 0, DRAFT_START] >> BRANCH_BIT, cursors[row, 0, DRAFTS])


def _note(digest: bytes, value: Any) -> None:
    _notes.pop(digest, None)
    _notes[digest] = value
    if len(_notes) > REMEMBERED:
        _notes.popitem(last=False)


def _records(deltas: ndarray, keys: ndarray, cursors: ndarray, slots: ndarray, row: Any) -> bytes:
    start, count = cursors[row, 0, [DRAFT_START, DRAFTS]] % (1 << BRANCH_BIT)
    return _digest(slots[row], *(x[row, 0, start : start + count] for x in (deltas, keys)))


def _digest(*arrays: Any) -> bytes:
    return hashlib.blake2b(b"".join(x.tobytes() for x in arrays), digest_size=16).digest()
