"""Debug mode's checks of verify and commit, for the ring and for the conv.

A cache does not hold its drafts' parents. So each verify in debug mode notes them here, under a
digest of what it wrote, and a commit that finds that digest in its state can check its path.
"""

import collections
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgdn._core import debug
from jaxgdn._state.cache import ring_faults
from pallas_kernels.spec import DRAFT_START, DRAFTS, Ring

#: How many rows of drafts are remembered. The commit of an older one gets fewer checks.
REMEMBERED = 2**17
_notes: collections.OrderedDict[bytes, list[int]] = collections.OrderedDict()


def verify_faults(max_draft: int, **arguments: Any) -> None:
    ring_faults(**arguments)
    _draft_faults(max_draft, **arguments)


def conv_verify_faults(conv_drafts: np.ndarray, **arguments: Any) -> None:
    _draft_faults(conv_drafts.shape[1], **arguments)


def note_verify(ring: Ring, slots: np.ndarray, live: np.ndarray, parents: Any, **_: Any) -> None:
    for row in np.flatnonzero(live):
        _note(_records(ring, slots, row), parents, row)


def note_conv_verify(
    conv_state: Any, conv_drafts: Any, slots: np.ndarray, live: np.ndarray, parents: Any, **_: Any
) -> None:
    for row in np.flatnonzero(live):
        _note(_digest(slots[row], conv_drafts[row]), None, row)
        _note(_digest(slots[row], conv_drafts[row], conv_state[row]), parents, row)


def commit_faults(ring: Ring, slots: np.ndarray, live: np.ndarray, accepted: np.ndarray) -> None:
    ring_faults(ring, live)
    for row, path in _paths(accepted, ring.cursors, live):
        _check_path(_records(ring, slots, row), path, accepted, row)


def conv_commit_faults(
    conv_state: Any, conv_drafts: Any, cursors: Any, slots: Any, live: Any, accepted: Any
) -> None:
    for row, path in _paths(accepted, cursors, live):
        verified = _digest(slots[row], conv_drafts[row], conv_state[row])
        if path and verified not in _notes and _digest(slots[row], conv_drafts[row]) in _notes:
            raise ValueError(
                f"`conv_state` has changed since its drafts were verified, in row {row}: "
                "call conv_commit once for each conv_verify"
            )
        _check_path(verified, path, accepted, row)


def _draft_faults(
    max_draft: int, live: np.ndarray, cu_seqlens: np.ndarray, parents: Any, **_: Any
) -> None:
    lengths, place = np.diff(cu_seqlens), np.arange(max_draft)
    limit = f"more than `max_draft` = {max_draft}"
    message = f"`cu_seqlens` gives row {{row}} {{value}} tokens, {limit}"
    debug.forbid(live & (lengths > max_draft), message, lengths)
    if parents is not None:
        wrong = (parents >= place) & (place > 0) & (place < lengths[:, None])
        message = "`parents` must name earlier drafts, but row {row} is {value}"
        debug.forbid(live & wrong.any(axis=1), message, parents)


def _paths(accepted: np.ndarray, cursors: Any, live: np.ndarray) -> Iterator[tuple[int, list[int]]]:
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


def _check_path(digest: bytes, path: list[int], accepted: np.ndarray, row: Any) -> None:
    if (parents := _notes.get(digest)) is None:
        return
    if [max(parents[i], -1) if i and parents else i - 1 for i in path] != [-1, *path][:-1]:
        raise ValueError(
            f"`accepted` is {accepted[row].tolist()} in row {row}, which is no path from a root "
            f"through the drafts that were verified, whose parents are {parents or 'a chain'}"
        )


def _note(digest: bytes, parents: Any, row: Any) -> None:
    """A chain has no list of parents."""
    _notes.pop(digest, None)
    _notes[digest] = [] if parents is None else parents[row].tolist()
    if len(_notes) > REMEMBERED:
        _notes.popitem(last=False)


def _records(ring: Ring, slots: np.ndarray, row: Any) -> bytes:
    start, count = ring.cursors[row, 0, [DRAFT_START, DRAFTS]]
    return _digest(slots[row], *(x[row, 0, start : start + count] for x in ring[:3]))


def _digest(*arrays: Any) -> bytes:
    return hashlib.blake2b(b"".join(x.tobytes() for x in arrays), digest_size=16).digest()
