"""Structures for every Triton kernel, from a function that makes scores of given sizes."""

import torch

import structeg
from structeg import WCFG, Alignment, DependencyTree, LinearChain, NestedSpans, SemiMarkov, SpanningTree, SpanTree


def chain(width, count, steps=(), ends=True, holes=True):
    def build(scores):
        emissions = scores(3, width, count)
        mask = torch.rand(3, width, generator=torch.Generator().manual_seed(1)) < 0.7
        mask[0], mask[1, : width // 2], mask[2] = True, False, False
        start, end = (scores(count), scores(3, count)) if ends else (None, None)
        mask = mask.to(emissions.device) if holes else None
        return LinearChain(emissions, scores(*steps, count, count), mask, None, start, end)

    return build


def sparse_grammar(scores):
    rules = torch.cartesian_prod(torch.arange(2), torch.arange(4), torch.arange(4))
    rules = rules[torch.randperm(32, generator=torch.Generator().manual_seed(1))[:23]]
    terminals = scores(3, 4, 2)
    anchored = scores(3, 4, 4, 2), scores(3, 3, 2)
    return WCFG(terminals, scores(23), scores(4), [4, 1, 0], *anchored, rules.to(terminals.device))


BUILDERS = {
    "chain": chain(6, 9),
    "bare chain": chain(4, 2, (3,), ends=False, holes=False),
    "chain by step": chain(5, 3, (3, 4)),
    "chain of 37 labels": chain(3, 37),
    "long chain": chain(11, 3),
    "long chain by step": chain(10, 2, (3, 9), ends=False),
    "wide chain": chain(4, 5),
    "wide chain by step": chain(4, 5, (3, 3), ends=False, holes=False),
    "span tree": lambda scores: SpanTree(scores(3, 6, 6, 3), [6, 1, 0]),
    "span tree with empty": lambda scores: SpanTree(scores(3, 7, 7, 5), [7, 2, 0], 2),
    "projective": lambda scores: DependencyTree(scores(3, 6, 6), [6, 1, 0]),
    "projective with relations": lambda scores: DependencyTree(scores(3, 5, 5, 3), [5, 2, 0], multiroot=True),
    "spanning": lambda scores: SpanningTree(scores(3, 6, 6), [6, 1, 0]),
    "spanning with relations": lambda scores: SpanningTree(scores(3, 5, 5, 3), [5, 2, 0], multiroot=True),
    "segments": lambda scores: SemiMarkov(scores(3, 4, 4, 2, 2), [5, 1, 0]),
    "segments from spans": lambda scores: SemiMarkov.from_spans(scores(3, 5, 3, 3), scores(3, 3), [5, 1, 0]),
    "nested": lambda scores: NestedSpans(scores(3, 6, 4, 3) + 1, [6, 1, 0], missed_cost=2.3),
    "alignment": lambda scores: Alignment(scores(3, 4, 6), [4, 1, 0], [6, 3, 2]),
    "grammar": lambda scores: WCFG(scores(3, 4, 1), scores(3, 2, 3, 3), scores(2), [4, 2, 0]),
    "sparse grammar": sparse_grammar,
}


def build(name, patch, scores, backend="triton"):
    """`patch` is a `MonkeyPatch`. The limits of the chains' kernels fall, so that small chains reach them all."""
    from structeg.structures.chain.by_triton import narrow

    if "long" in name:
        patch.setattr(narrow, "LONG", 8)
    if "wide" in name:
        patch.setattr(narrow, "MOST_LABELS", 4)
    with structeg.unchecked():
        structure = BUILDERS[name](scores)
    structure._backend = backend
    return structure


def damaged(gold, random):
    """One label of the first row is changed, most often one that is in use."""
    labels = gold.clone().view(len(gold), -1)
    row = labels[0]
    places = (row >= 0).nonzero()[:, 0].tolist() if random.random() < 0.6 else range(len(row))
    row[random.choice(places)] = random.choice([-100, -100, -1, 0, 0, 1, 1, 2, 3, 10**7])
    return labels.view(gold.shape)


def outcome(structure, labels, objective):
    """The losses, or the error."""
    try:
        losses = structure.loss(labels, objective).tolist()
        structeg.finish_checks()
    except structeg.InputError as error:
        return str(error).removeprefix("in an earlier call: ")
    return losses
