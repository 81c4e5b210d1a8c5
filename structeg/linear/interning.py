"""Numbers the attributes that templates make, without building their names.

An attribute's key is a row of integers: its template's group, then one value for each of the template's atoms. An atom
(anchor, offset, column, view) reads a view of the word at `anchors[item, anchor] + offset`, or the anchor if view < 0.
"""

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline, kernel
from structeg.kernels.simd import prefetch

EMPTY = -1
GROUP, SINGLE, ATOMS = range(3)  # A template's row has its group; its column of `singles`, or −1; then its atoms or −1.
_FIRST = 2  # `singles` holds an attribute's number plus this, so that 0 means not looked up yet and 1 absent.
_PENDING = -_FIRST
NO_SINGLE = EMPTY + _FIRST
_BLOCK = 128  # items, for which each loop does one simple thing, so that many wait for memory at once
_FACTORS = np.array(
    [0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1, 0xCC9E2D51, 0x1B873593, 0xE6546B65], np.uint32
)


@inline
def _term(position: int, value: int) -> np.uint32:
    """Return an entry's share of its key's hash, which is 0 for padding."""
    return np.uint32(np.uint32(value) * _FACTORS[position % len(_FACTORS)])


@inline
def _slot_at(slots: Array, code: np.uint32) -> np.uint32:
    mixed = np.uint32((code ^ np.uint32(code >> np.uint32(15))) * np.uint32(0x85EBCA6B))
    return np.uint32((mixed ^ np.uint32(mixed >> np.uint32(13))) & np.uint32(len(slots) - 1))


@inline
def _first_slot(slots: Array, key: Array) -> int:
    code = np.uint32(0)
    for position in range(len(key)):
        code = np.uint32(code + _term(position, key[position]))
    return int(np.int64(_slot_at(slots, code)))


@helper
def slot_of(slots: Array, keys: Array, key: Array) -> int:
    """Find the key's slot in an open-addressed table whose size is a power of two, or where it would go."""
    slot = _first_slot(slots, key)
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
    """Enter the keys, which are distinct, into `slots` that are all `EMPTY`."""
    _index(keys, slots)


@helper
def _index(keys: Array, slots: Array) -> None:
    for number in range(len(keys)):
        prefetch(slots, (_first_slot(slots, keys[min(number + 16, len(keys) - 1)]),))
        slot = _first_slot(slots, keys[number])
        while slots[slot] != EMPTY:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot] = number


@kernel
def lay_out(rows: Array, numbers: Array, lengths: Array, margin: int, first: int, words: Array, places: Array) -> None:
    """Write `rows[numbers]` to the columns of `words` from the `first` on, and each token's place there to `places`.

    Each sentence stands between margins, whose rows count from 1.
    """
    place = token = 0
    for length in lengths:
        for step in range(length + 2 * margin):
            is_token = margin <= step < margin + length
            for column in range(min(numbers.shape[1], words.shape[1] - first)):
                outside = 1 + (step if step < margin else step - length)
                words[place, first + column] = rows[np.uint32(numbers[token, column])] if is_token else outside
            if is_token:
                places[token] = place
                token += 1
            place += 1


@kernel
def look_up(
    atoms: Array,
    templates: Array,
    words: Array,
    views: Array,
    anchors: Array,
    keys: Array,
    count: int,
    slots: Array,
    singles: Array,
    grow: bool,
    counts: Array,
    out: Array,
) -> tuple[int, int]:
    """Write the numbers of the items' attributes to `out`, and how many each item has to `counts`.

    A negative value makes no attribute. Unknown keys are added if `grow`, and must fit. `singles` remembers what a
    template of one string s gave, in row s + 1. Returns the number of keys and of entries in `out`.
    """
    values = np.empty((len(atoms), _BLOCK), np.int32)
    found = np.empty((len(templates), _BLOCK), np.int32)
    notes = np.empty((3, _BLOCK), np.uint32)
    key = np.empty(keys.shape[1], np.int32)
    used = 0
    for begin in range(0, len(anchors), _BLOCK):
        block = anchors[begin : begin + _BLOCK]
        _read_atoms(atoms, words, views, block, values)
        _find(templates, values, len(block), keys, slots, singles, grow, notes, found)
        if grow:
            count = _add_new(templates, values, len(block), keys, count, slots, key, found)
        used += _gather(found, len(block), counts[begin:], out[used:])
    return count, used


@helper
def _read_atoms(atoms: Array, words: Array, views: Array, anchors: Array, values: Array) -> None:
    for a in range(len(atoms)):
        anchor, offset, column, view = np.uint64(atoms[a, 0]), atoms[a, 1], np.uint64(atoms[a, 2]), atoms[a, 3]
        of_atom = values[a]
        for i in range(np.uint64(len(anchors))):
            place = anchors[i, anchor]
            of_atom[i] = (
                place if view < 0 else views[np.uint32(words[np.uint64(place + offset), column]), np.uint64(view)]
            )


@helper
def _find(
    templates: Array,
    values: Array,
    items: int,
    keys: Array,
    slots: Array,
    singles: Array,
    grow: bool,
    notes: Array,
    found: Array,
) -> None:
    """Write each template's attributes. Those that the table lacks are `_PENDING` if it is to `grow`, else `EMPTY`."""
    for number in range(len(templates)):
        template, attributes, wanted = templates[number], found[number], notes[0]
        column = template[SINGLE]
        if column >= 0:
            strings = values[template[ATOMS]]
            for i in range(np.uint64(items)):
                attributes[i] = (singles[np.uint32(strings[i] + 1), np.uint64(column)]) - _FIRST
        else:
            for i in range(np.uint64(items)):
                attributes[i] = _PENDING
            for atom in template[ATOMS:]:
                if atom < 0:
                    break
                for i in range(np.uint64(items)):
                    attributes[i] |= values[np.uint64(atom), i] >> 31  # A negative value makes it `EMPTY`.
        waiting = np.uint64(0)
        for i in range(np.uint64(items)):
            wanted[waiting] = i
            waiting += np.uint64(attributes[i] == _PENDING)
        if not waiting:
            continue
        _search(template, values, waiting, keys, slots, _PENDING if grow else EMPTY, notes, attributes)
        if column >= 0:
            for i in range(np.uint64(items)):
                singles[np.uint32(values[template[ATOMS], i] + 1), np.uint64(column)] = attributes[i] + _FIRST


@helper
def _search(
    template: Array,
    values: Array,
    waiting: np.uint64,
    keys: Array,
    slots: Array,
    absent: int,
    notes: Array,
    found: Array,
) -> None:
    """Search for the keys of the first so many items in `notes[0]`. Each round tries one slot for all that wait."""
    wanted, places, differences = notes[0], notes[1], notes[2]
    mask = np.uint32(len(slots) - 1)
    group = template[GROUP]
    for n in range(waiting):
        places[n] = _term(0, group)
    for position in range(1, keys.shape[1]):
        atom = template[ATOMS + position - 1]
        if atom < 0:
            break
        for n in range(waiting):
            places[n] += _term(position, values[np.uint64(atom), wanted[n]])
    for n in range(waiting):
        places[n] = _slot_at(slots, places[n])
    while waiting:
        for n in range(waiting):
            found[wanted[n]] = number = slots[places[n]]
            differences[n] = keys[np.uint32(max(number, 0)), 0] ^ group
        for k in range(np.uint64(keys.shape[1] - 1)):
            atom = template[np.uint64(ATOMS) + k]
            if atom < 0:
                break
            for n in range(waiting):
                i = wanted[n]
                differences[n] |= keys[np.uint32(max(found[i], 0)), k + np.uint64(1)] ^ values[np.uint64(atom), i]
        left = np.uint64(0)
        for n in range(waiting):
            i = wanted[n]
            is_taken = found[i] != EMPTY
            found[i] = found[i] if is_taken else absent
            wanted[left] = i
            places[left] = (places[n] + np.uint32(1)) & mask
            left += np.uint64(is_taken & (differences[n] != 0))
        waiting = left


@helper
def _add_new(
    templates: Array, values: Array, items: int, keys: Array, count: int, slots: Array, key: Array, found: Array
) -> int:
    """Number the pending attributes, item by item. Return the number of keys."""
    for i in range(items):
        for number in range(len(templates)):
            if found[np.uint64(number), np.uint64(i)] != _PENDING:
                continue
            key[0] = templates[number, GROUP]
            for k in range(1, len(key)):
                atom = templates[number, ATOMS + k - 1]
                key[k] = values[atom, i] if atom >= 0 else 0
            slot = slot_of(slots, keys, key)
            if slots[slot] == EMPTY:
                for k in range(len(key)):
                    keys[count, k] = key[k]
                slots[slot] = count
                count += 1
            found[number, i] = slots[slot]
    return count


@helper
def _gather(found: Array, items: int, counts: Array, out: Array) -> int:
    used = np.uint64(0)
    for i in range(np.uint64(items)):
        before = used
        for number in range(np.uint64(len(found))):
            out[used] = found[number, i]
            used += np.uint64(found[number, i] != EMPTY)
        counts[i] = used - before
    return int(np.int64(used))
