"""No index reaches a kernel unchecked, also in the modes where the constructors cannot look at values."""

import pytest
import torch

from structeg import WCFG, InputError, LinearChain, SpanTree
from structeg.nn import CRF
from structeg.structures.common.checks import trusting

MODES = {
    "eager": lambda function: function,
    "compiled": lambda function: torch.compile(function, backend="eager"),
    "unchecked": lambda function: trusting()(function),
}
RULES = [[0, 2, 2], [1, 0, 2]]


def grammar(lengths, rules):
    spans = torch.zeros(1, 4, 4, 2)
    return WCFG(torch.zeros(1, 4, 1), torch.zeros(len(rules)), torch.zeros(2), lengths, spans, rule_index=rules)


BAD = {
    "a long tree": (lambda lengths: SpanTree(torch.zeros(1, 4, 4, 2), lengths), [400]),
    "a tree of negative length": (lambda lengths: SpanTree(torch.zeros(1, 4, 4, 2), lengths), [-3]),
    "a long grammar": (lambda lengths: grammar(lengths, torch.tensor(RULES)), [400]),
    "a child past the symbols": (lambda rules: grammar(None, rules), [[0, 2, 2], [1, 10**7, 2]]),
    "a parent that is a preterminal": (lambda rules: grammar(None, rules), [[0, 2, 2], [2, 0, 2]]),
    "a negative child": (lambda rules: grammar(None, rules), [[0, 2, 2], [1, -(10**7), 2]]),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", BAD)
@pytest.mark.parametrize("method", ["log_partition", "argmax"])
def test_lengths_and_rules_out_of_range_are_refused(method, case, mode):
    build, indices = BAD[case]
    with pytest.raises(InputError, match=r"lengths must be from|rule_index"):
        MODES[mode](lambda given: getattr(build(given), method)())(torch.tensor(indices))


@pytest.mark.parametrize("mode", MODES)
def test_labels_out_of_range_are_refused(mode):
    with pytest.raises((InputError, RuntimeError), match=r"labels must be from 0 to 2|out of bounds"):
        MODES[mode](CRF(3).loss)(torch.zeros(1, 2, 3), torch.tensor([[0, 10**7]]))


@pytest.mark.parametrize(
    "structure",
    [
        LinearChain(torch.zeros(2, 4, 3), torch.zeros(3, 3), None, [4, 2], torch.zeros(3), torch.zeros(3)),
        SpanTree(torch.zeros(2, 4, 4, 2)),
        grammar(None, torch.tensor([*RULES, [0, 1, 2]])),
    ],
    ids=lambda structure: type(structure).__name__,
)
def test_other_potentials_must_fit_the_structure(structure):
    for name, part in structure.potentials._asdict().items():
        if part is None:
            continue
        shrunk = part.narrow(1, 0, part.shape[1] - 1)
        other = structure.with_potentials(structure.potentials._replace(**{name: shrunk}))
        for method in (other.log_partition, other.argmax):
            with pytest.raises((InputError, RuntimeError)):
                method()
