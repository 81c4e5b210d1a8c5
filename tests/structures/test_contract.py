"""Every structure, backend and dtype against enumeration. It runs on CUDA where there is one."""

import functools
import math
from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close

from structeg import InputError
from structeg.semirings import Semiring
from structeg.structures.common.parts import map_parts, present, refill
from tests.enumeration import CASES

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
UNUSABLE = {"numba"} if DEVICE == "cuda" else set() if find_spec("triton") else {"triton"}
PAIRS = [(name, backend) for name, case in CASES.items() for backend in case().backends if backend not in UNUSABLE]
KINDS = {"plain": {}, "forbidden": {"forbid": 0.12, "seed": 1}, "huge": {"scale": 400.0, "seed": 2}}
MAIN = "chain", "tree with empty", "sparse grammar", "segments", "arcs", "spanning arcs", "nested spans", "alignment"
pytestmark = pytest.mark.quick
every_backend = pytest.mark.parametrize(("name", "backend"), PAIRS)


def with_triton_for(*names):
    """Triton's interpreter is slow. What its kernels share is tested on these, and on the others with --all."""
    marked = [pytest.param(n, b, marks=[pytest.mark.slow] * (b == "triton" and n not in names)) for n, b in PAIRS]
    return pytest.mark.parametrize(("name", "backend"), marked)


every_structure = pytest.mark.parametrize("name", CASES)


class Truth:
    """A case's labellings and scores by row, without the forbidden ones."""

    def __init__(self, name, **options):
        self.case = CASES[name](**options)
        self.leaves = [part.clone().requires_grad_() for part in self.case.inputs]
        rows = [[pair for pair in self.case.listing(self.leaves, row) if pair[1] > -math.inf] for row in range(3)]
        self.labels = [[labels for labels, _ in row] for row in rows]
        self.scores = [torch.stack([score for _, score in row]) if row else torch.zeros(0).double() for row in rows]
        self.possible = torch.tensor([bool(row) for row in rows])
        self.log_partition = torch.stack([scores.logsumexp(0) for scores in self.scores])

    def build(self, backend=None, dtype=torch.float64):
        inputs = [part.to(DEVICE, dtype, copy=True).requires_grad_() for part in self.case.inputs]
        return self.case.build(inputs, backend), inputs

    def gradients(self, total):
        return torch.autograd.grad(total, self.leaves, retain_graph=True, materialize_grads=True)

    def place(self, row, labels):
        return next(n for n, known in enumerate(self.labels[row]) if torch.equal(known, labels.cpu()))

    def gold(self):
        return torch.stack([labels[len(labels) // 3] for labels in self.labels])


@functools.cache
def truth_of(name, kind="plain"):
    return Truth(name, **KINDS[kind])


def close(found, wanted, tolerance=1e-9):
    assert_close(found.detach().cpu().double(), wanted.detach(), rtol=tolerance, atol=tolerance)


@with_triton_for(*MAIN)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_log_partition_and_gradients(name, backend, kind, dtype):
    truth, tolerance = truth_of(name, kind), 1e-9 if dtype == torch.float64 else 2e-3 if kind == "huge" else 2e-5
    structure, inputs = truth.build(backend, dtype)
    value, weights = structure.log_partition(), torch.tensor([1.0, 2.0, -0.5])
    assert value.dtype == dtype
    close(value, truth.log_partition, tolerance)
    wanted = truth.gradients(sum(w * s.logsumexp(0) for w, s in zip(weights, truth.scores) if len(s)))
    for found, gradient in zip(torch.autograd.grad(value, inputs, weights.to(value), materialize_grads=True), wanted):
        close(found, gradient, tolerance)


@with_triton_for(*MAIN)
@pytest.mark.parametrize("kind", KINDS)
def test_best_entropy_and_count(name, backend, kind):
    truth = truth_of(name, kind)
    structure, _ = truth.build(backend)
    best, top, entropy = structure.argmax().cpu(), structure.max_score(), structure.entropy()
    assert structure.count().tolist() == list(map(len, truth.scores))
    for row, scores in enumerate(truth.scores):
        if not len(scores):
            assert (best[row] == -100).all()
            assert (top[row], entropy[row]) == (-math.inf, 0)
            continue
        close(scores[truth.place(row, best[row])], scores.max())
        close(top[row], scores.max())
        close(entropy[row], -(scores.softmax(0) * scores.log_softmax(0)).sum(), 1e-8)


@every_backend
def test_marginals_are_expected_indicators(name, backend):
    truth = truth_of(name)
    structure, _ = truth.build(backend)
    marginals = [part for part in structure.marginals() if part is not None]
    expected = [torch.zeros_like(part) for part in marginals]
    chances = [scores.softmax(0).tolist() for scores in truth.scores]
    for n in range(max(map(len, chances))):
        labels = torch.stack([row[n % len(row)] for row in truth.labels]).to(DEVICE)
        shares = torch.tensor([row[n] if n < len(row) else 0.0 for row in chances], dtype=torch.float64, device=DEVICE)
        for total, used in zip(expected, [part for part in structure.indicator(labels) if part is not None]):
            total += used * shares.view(-1, *[1] * (used.dim() - 1))
    for found, wanted in zip(marginals, expected):
        close(found, wanted.cpu())


@with_triton_for(*MAIN)
@pytest.mark.parametrize("objective", ["log", "hinge", "softmax_margin"])
def test_losses_and_their_gradients(name, backend, objective):
    truth = truth_of(name)
    (structure, inputs), gold, wanted = truth.build(backend), truth.gold(), []
    for row, scores in enumerate(truth.scores):
        costs = torch.tensor(
            [truth.case.cost_in(row, gold[row], other) * (objective != "log") for other in truth.labels[row]]
        )
        top = (scores + costs).max() if objective == "hinge" else (scores + costs).logsumexp(0)
        wanted.append(top - scores[truth.place(row, gold[row])])
    loss = structure.loss(gold.to(DEVICE), objective)
    close(loss, torch.stack(wanted))
    if objective != "hinge" or "segments" not in name:
        for found, gradient in zip(
            torch.autograd.grad(loss.sum(), inputs, materialize_grads=True), truth.gradients(sum(wanted))
        ):
            close(found, gradient)


@every_structure
def test_scores_cross_entropy_and_kl(name):
    truth, other = truth_of(name), Truth(name, seed=5)
    (p, _), (q, _), gold = truth.build(), other.build(), truth.gold()
    scores = torch.stack([truth.scores[row][truth.place(row, gold[row])] for row in range(3)])
    close(p.score(gold.to(DEVICE)), scores)
    close(p.log_prob(gold.to(DEVICE)), scores - truth.log_partition)
    assert torch.equal(p.decode(p.indicator(gold.to(DEVICE))).cpu(), gold)
    logs = [(a.log_softmax(0), b.log_softmax(0)) for a, b in zip(truth.scores, other.scores)]
    close(p.cross_entropy(q), torch.stack([-(a.exp() * b).sum() for a, b in logs]))
    close(p.kl(q), torch.stack([(a.exp() * (a - b)).sum() for a, b in logs]))


@every_structure
@pytest.mark.parametrize("kind", ["plain", "forbidden"])
def test_topk(name, kind):
    truth = truth_of(name, kind)
    scores, labels = truth.build()[0].topk(6)
    for row, known in enumerate(truth.scores):
        count = min(6, len(known))
        close(scores[:count, row], known.topk(count).values)
        places = [truth.place(row, one) for one in labels[:count, row]]
        assert len(set(places)) == count
        close(known[places], known.topk(count).values)
        assert (scores[count:, row] == -math.inf).all()
        assert (labels[count:, row] == -100).all()


@pytest.mark.parametrize(("name", "backend"), [pair for pair in PAIRS if pair[1] in ("reference", "numba")])
def test_samples_follow_the_distribution(name, backend):
    truth, count = truth_of(name, "forbidden"), 1500
    samples = truth.build(backend)[0].sample((count,)).cpu()
    for row in truth.possible.nonzero()[:, 0].tolist():
        distinct, counts = samples[:, row].unique(dim=0, return_counts=True)
        found, wanted = torch.zeros(len(truth.labels[row])), truth.scores[row].detach().softmax(0) * count
        found[[truth.place(row, one) for one in distinct]] = counts.float()
        assert ((found - wanted).abs() <= 4.5 * wanted.sqrt() + 2).all()


@every_structure
def test_conditioning_on_some_labels(name):
    truth = truth_of(name)
    structure, gold = truth.build()[0], truth.gold()
    known = gold.masked_fill(torch.rand(gold.shape) < 0.5, -100)
    agreeing = [[bool(((y == known[row]) | (known[row] < 0)).all()) for y in truth.labels[row]] for row in range(3)]
    wanted = torch.stack([scores[kept].logsumexp(0) for scores, kept in zip(truth.scores, agreeing)])
    close(structure.condition(known.to(DEVICE)).log_partition(), wanted)
    close(structure.partial_log_prob(known.to(DEVICE)), wanted - truth.log_partition)


@pytest.mark.parametrize("name", [name for name in CASES if "spanning" not in name])
def test_a_users_semiring(name):
    class Real(Semiring):
        lift, times = staticmethod(torch.exp), staticmethod(torch.mul)

        def sum(self, values, dim):
            return values.sum(dim)

    truth = truth_of(name, "forbidden")
    close(truth.build()[0].reduce(Real()), truth.log_partition.exp())


@with_triton_for("chain", "tree with empty", "arcs", "nested spans")
def test_inference_mode_autocast_and_nan_padding(name, backend):
    truth = truth_of(name)
    plain = truth.build(backend, torch.float32)[0]
    masks = plain.part_mask()
    padded = [
        p if p is None or m is None else p.detach().masked_fill(~m, math.nan) for p, m in zip(plain._scores, masks)
    ]
    copies = [part if part is None else part.clone() for part in padded]
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        structure = plain.with_potentials(type(plain.potentials)(*padded))
        found = structure.log_partition(), structure.entropy(), structure.argmax(), *structure.marginals()
        best, drawn = structure.topk(2), structure.sample((2,), torch.Generator(DEVICE).manual_seed(0))
    assert_close(found, (plain.log_partition(), plain.entropy(), plain.argmax(), *plain.marginals()))
    assert_close((best, drawn), (plain.topk(2), plain.sample((2,), torch.Generator(DEVICE).manual_seed(0))))
    assert_close(padded, copies, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "backend"), [pair for pair in PAIRS if pair[0] in ("chain", "tree with empty", "anchored grammar")]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_summed_in_float32(name, backend, dtype):
    truth = truth_of(name)
    structure, inputs = truth.build(backend, dtype)
    wanted = truth.case.build([part.detach().double() for part in inputs], "reference").log_partition()
    assert structure.log_partition().dtype == torch.float32
    close(structure.log_partition(), wanted.cpu(), 1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "chain",
        "chain by step",
        "tree with empty",
        "anchored grammar",
        "sparse grammar",
        "field",
        "segments",
        "arcs",
        "spanning arcs",
        "alignment",
    ],
)
def test_higher_derivatives(name):
    truth = truth_of(name)
    inputs = truth.build()[1]

    def inner_layers(*parts):
        structure = truth.case.build(parts)
        return structure.log_partition(), structure.entropy(), structure.marginals()[0]

    assert torch.autograd.gradcheck(inner_layers, inputs, fast_mode=True, nondet_tol=1e-9)
    assert torch.autograd.gradgradcheck(inner_layers, inputs, fast_mode=True, nondet_tol=1e-9)


@every_structure
@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_through_marginals_is_the_covariance(name, kind):
    truth = truth_of(name, kind)
    structure, inputs = truth.build()
    directions = [torch.randn_like(part) for part in truth.case.inputs]
    first = torch.autograd.grad(structure.log_partition().sum(), inputs, create_graph=True, materialize_grads=True)
    found = torch.autograd.grad(first, inputs, [part.to(DEVICE) for part in directions], materialize_grads=True)
    total = 0
    for row in truth.possible.nonzero()[:, 0].tolist():
        sums = torch.stack([score for labels, score in truth.case.listing(directions, row)])
        is_allowed = torch.stack([score for _, score in truth.case.listing(truth.case.inputs, row)]) > -math.inf
        total = total + truth.scores[row].softmax(0) @ sums[is_allowed]
    for gradient, wanted in zip(found, truth.gradients(total)):
        close(gradient, wanted, 1e-8)


@every_structure
def test_minimum_risk(name):
    truth = truth_of(name, "forbidden")
    found = truth.build()[0].min_risk().cpu()
    for row in truth.possible.nonzero()[:, 0].tolist():
        labels = truth.labels[row]
        if len(labels) > 90:
            continue
        costs = torch.tensor([[truth.case.cost_in(row, gold, other) for other in labels] for gold in labels])
        risks = truth.scores[row].softmax(0) @ costs.double()
        close(risks[truth.place(row, found[row])], risks.min())


@every_structure
def test_relaxed_and_straight_through_samples(name):
    truth = truth_of(name)
    structure, inputs = truth.build()

    def seeded():
        return torch.Generator(DEVICE).manual_seed(3)

    drawn = structure.straight_through_sample(seeded())
    assert_close(present(drawn), present(structure.indicator(structure.sample((), seeded()))))
    direction = [torch.randn_like(part) for part in present(drawn)]

    def gradient(parts):
        return torch.cat([part.flatten() for part in torch.autograd.grad(present(parts), inputs, direction)])

    assert_close(gradient(drawn), gradient(structure.marginals()))
    cold = structure.relaxed_sample(1e-5, seeded())
    assert_close(present(cold), present(structure.indicator(structure.decode(cold))), atol=1e-5, rtol=0)
    warm = structure.relaxed_sample(1.0, seeded())
    assert not all(map(torch.allclose, present(warm), present(structure.marginals())))
    assert gradient(warm).abs().sum() > 1e-3


@every_structure
def test_indexing_by_batch_and_repr(name):
    truth = truth_of(name)
    structure = truth.build()[0]
    for index in (1, -1, slice(1, None), [2, 0, 2, 1], torch.tensor([True, False, True]), slice(0)):
        close(structure[index].log_partition(), truth.log_partition[index].reshape(-1))
    assert torch.equal(torch.cat([row.argmax() for row in structure]), structure.argmax())
    assert repr(structure).startswith(f"{type(structure).__name__}(")
    assert "dtype=torch.float64" in repr(structure)


@every_structure
def test_value_and_argmax_compile_whole(name):
    truth = truth_of(name, "forbidden")
    structure, inputs = truth.build()

    def infer(*parts):
        built = truth.case.build(parts)
        return built.log_partition(), built.argmax()

    torch.compiler.reset()
    value, best = torch.compile(infer, fullgraph=True, backend="aot_eager")(*inputs)
    close(value, truth.log_partition)
    assert torch.equal(best, structure.argmax())
    gradients = [
        torch.autograd.grad(v.sum(), inputs, materialize_grads=True) for v in (value, structure.log_partition())
    ]
    assert_close(*gradients)


@every_structure
def test_torch_func(name):
    truth = truth_of(name)
    inputs = tuple(part.detach() for part in truth.build()[1])

    def total(*parts):
        return truth.case.build(parts).log_partition().sum()

    wanted = truth.gradients(truth.log_partition.sum())
    close(torch.func.grad(total)(*inputs), wanted[0])
    close(torch.func.jvp(total, inputs, inputs)[1], sum((a * b.cpu()).sum() for a, b in zip(wanted, inputs)))
    stacked = torch.func.vmap(lambda first: total(first, *inputs[1:]))(inputs[0].expand(2, *inputs[0].shape))
    close(stacked, truth.log_partition.sum().expand(2))


@every_structure
def test_nothing_is_left_on_the_cpu(name):
    truth = truth_of(name)
    structure, gold = truth.case.build([part.to("meta") for part in truth.case.inputs]), truth.gold().to("meta")
    results = [structure.log_partition(), structure.argmax(), structure.entropy(), structure.loss(gold, "hinge")]
    assert all(result.is_meta and len(result) == 3 for result in results)


@every_structure
def test_wrong_labels_are_named(name):
    truth = truth_of(name)
    structure, gold = truth.build()[0], truth.gold().to(DEVICE)
    for wrong in (gold[:2], gold.double(), torch.where(gold >= 0, 99, gold)):
        with pytest.raises(InputError, match="labels must"):
            structure.loss(wrong)


@with_triton_for("tree", "spanning arcs", "alignment", "flat spans")
def test_a_nan_spoils_its_row_and_no_other(name, backend):
    clean = truth_of(name).build(backend)[0]._detached()
    clean = clean.with_potentials(map_parts(torch.Tensor.contiguous, clean.potentials))
    wanted = {method: getattr(clean, method)() for method in ("log_partition", "max_score", "entropy")}
    wanted_labels = clean.argmax()
    for field, used in enumerate(clean.marginals()):
        if used is None:
            continue
        parts = [part if part is None else part.clone() for part in clean.potentials]
        parts[field][0].view(-1)[used[0].argmax()] = math.nan
        structure = clean.with_potentials(refill(clean.potentials, present(parts)))
        for method, values in wanted.items():
            found = getattr(structure, method)()
            assert found[0].isnan(), method
            assert_close(found[1:], values[1:])
        assert structure.marginals()[field][0].isnan().any()
        labels = structure.argmax()
        assert (labels[0] == -100).all()
        assert torch.equal(labels[1:], wanted_labels[1:])
