"""The faults in slots, offsets and saves, which only their values show."""

import numpy as np

from jaxgdn._core.debug import Check

Sizes = dict[str, int]


def forbid(wrong: np.ndarray, message: str, values: np.ndarray) -> None:
    """Fails if any row is `wrong`. The message may show the first such {row} and its {value}."""
    for row in np.flatnonzero(wrong)[:1]:
        raise ValueError(message.format(row=row, value=values[row].tolist()))


def distinct(name: str, slots: np.ndarray, live: np.ndarray) -> None:
    _, inverse, uses = np.unique(slots, return_inverse=True, return_counts=True)
    message = f"`{name}` holds a duplicate live slot: {{value}}, first in row {{row}}"
    forbid(live & (uses[inverse] > 1), message, slots)


@Check
def _slots(
    slots: np.ndarray, live: np.ndarray, inplace_update: bool = True, update: bool = True
) -> None:
    if inplace_update and update:  # Rows that only read a slot may share it.
        distinct("slots", slots, live)


@Check
def _destinations(destinations: np.ndarray, live: np.ndarray) -> None:
    distinct("destinations", destinations, live)


@Check
def offsets(cu_seqlens: np.ndarray, sizes: Sizes) -> None:
    """Zeros at the end are padding."""
    used = cu_seqlens[: np.flatnonzero(cu_seqlens > 0).max(initial=-1) + 1]
    message = "`cu_seqlens` is decreasing: row {row} has length {value}"
    forbid(np.diff(used) < 0, message, np.diff(used))
    message = f"`cu_seqlens`[{{row}}] = {{value}} is outside the {sizes['tokens']} tokens"
    forbid((used < 0) | (used > sizes["tokens"]), message, used)


@Check
def _save_positions(
    save_at: np.ndarray,
    save_slots: np.ndarray,
    cu_seqlens: np.ndarray,
    live: np.ndarray,
    sizes: Sizes,
) -> None:
    lengths = np.diff(cu_seqlens.clip(0)).clip(0)
    outside = _saving(save_slots, live, sizes) & ((save_at < 0) | (save_at > lengths))
    message = "`save_at` is outside its sequence: in row {row}, [position, length] = {value}"
    forbid(outside, message, np.stack([save_at, lengths], axis=1))


@Check
def _save_slots(save_slots: np.ndarray, slots: np.ndarray, live: np.ndarray, sizes: Sizes) -> None:
    saving = _saving(save_slots, live, sizes)
    message = "`save_slots` holds {value} in row {row}, which is also a live slot in `slots`"
    forbid(saving & np.isin(save_slots, slots), message, save_slots)
    distinct("save_slots", np.where(saving, save_slots, -1), saving)


def _saving(save_slots: np.ndarray, live: np.ndarray, sizes: Sizes) -> np.ndarray:
    return live & (save_slots >= 0) & (save_slots < sizes["slots"])


#: For every operation that writes the slots of its rows.
OF_ROWS = _slots, _destinations, offsets, _save_positions, _save_slots
