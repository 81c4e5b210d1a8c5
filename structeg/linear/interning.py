"""Numbers the attributes that templates make, without building their names.

An attribute's key is a row of integers: its template's group, then one value for each of the template's atoms. An
atom (anchor, offset, view) reads `views[anchors[item, anchor] + offset, view]`, or the anchor itself if view < 0.
"""

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import inline, kernel

EMPTY = -1


@inline
def slot_of(slots: Array, keys: Array, key: Array) -> int:
    """Find the key's slot in an open-addressed table whose size is a power of two, or where it would go."""
    code = np.uint64(0)
    for value in key:
        code = (code ^ np.uint64(np.uint32(value))) * np.uint64(0x9E3779B97F4A7C15)
        code ^= code >> np.uint64(29)
    slot = int(np.int64(code >> np.uint64(1))) & (len(slots) - 1)
    while slots[slot] != EMPTY:
        same = True
        for n in range(len(key)):
            same &= keys[slots[slot], n] == key[n]
        if same:
            break
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def index(keys: Array, slots: Array) -> None:
    slots[:] = EMPTY
    for number in range(len(keys)):
        slots[slot_of(slots, keys, keys[number])] = number


@kernel
def look_up(
    groups: Array,
    atoms: Array,
    views: Array,
    anchors: Array,
    keys: Array,
    count: int,
    slots: Array,
    grow: bool,
    counts: Array,
    out: Array,
) -> tuple[int, int]:
    """Write the numbers of the items' attributes to `out`, and how many each item has to `counts`.

    `atoms` is [templates, most atoms, 3], padded with anchors of −1. A negative value makes no attribute. Unknown
    keys are added if `grow`, for which there must be room. Returns the number of keys and of entries in `out`.
    """
    key = np.zeros(keys.shape[1], np.int32)
    used = 0
    for item in range(len(anchors)):
        before = used
        for template in range(len(groups)):
            key[0] = groups[template]
            known = True
            for n in range(atoms.shape[1]):
                anchor = atoms[template, n, 0]
                offset = atoms[template, n, 1]
                view = atoms[template, n, 2]
                value = 0 if anchor < 0 else anchors[item, anchor]
                key[n + 1] = value if anchor < 0 or view < 0 else views[value + offset, view]
                known &= key[n + 1] >= 0
            if not known:
                continue
            slot = slot_of(slots, keys, key)
            if grow and slots[slot] == EMPTY:
                for n in range(len(key)):
                    keys[count, n] = key[n]
                slots[slot] = count
                count += 1
            if slots[slot] != EMPTY:
                out[used] = slots[slot]
                used += 1
        counts[item] = used - before
    return count, used
