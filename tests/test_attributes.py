"""Dicts of features, whose quick path must number them as the general one does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from structeg.errors import InputError
from structeg.linear.attributes import NamedAttributes

TEXT = st.text(st.sampled_from("a:\0é😀\ud800"), max_size=3)
TOKENS = st.lists(
    st.dictionaries(TEXT, TEXT | st.booleans() | st.floats(-9, 9) | st.integers(-2, 2), max_size=4), max_size=6
)


def spelled(tokens):
    return [(f"{k}:{v}", 1.0) if isinstance(v, str) else (k, float(v)) for token in tokens for k, v in token.items()]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(TOKENS, TOKENS)
def test_names_are_numbered_as_a_dict_would(train, test):
    known = list(dict.fromkeys(name for name, _ in spelled(train)))
    attributes = NamedAttributes()
    attributes.learn(train)
    assert attributes.names(np.arange(len(attributes))) == known
    attributes.keep(np.arange(len(known)) % 3 > 0)
    known = [name for n, name in enumerate(known) if n % 3]
    for tokens in (train + test, [*train, *test, ()]):  # A tuple among them takes the general path.
        counts, numbers, values = attributes.look_up_few(tokens)
        assert counts.tolist() == list(map(len, tokens))
        wanted = [(known.index(name) if name in known else -1, value) for name, value in spelled(train + test)]
        assert list(zip(numbers.tolist(), values.tolist())) == wanted


def test_long_many_and_unusual_entries():
    long = {"a" * 5000: "é" * 5000}
    many = list(map(str, range(5000)))
    attributes = NamedAttributes()
    items = attributes.learn([long, many, {"n": 2**70}])
    assert attributes.names(np.arange(len(attributes))) == ["a" * 5000 + ":" + "é" * 5000, *many, "n"]
    assert items.values[-1] == 2.0**70
    assert attributes.look_up([["7", "new"], ["new"]]).counts.tolist() == [1, 0]
    with pytest.raises(InputError, match="'n' is NaN or infinite"):
        attributes.look_up([{"n": float("nan")}])
    with pytest.raises(InputError, match="'n' is NaN or infinite"):
        attributes.look_up([{"n": 10**400}])
