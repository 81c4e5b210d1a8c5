"""Chooses the route on which a solver trains a built-in model."""

import numpy as np
import torch

from structeg.arrays import Array
from structeg.devices import free_bytes, has_triton
from structeg.errors import InputError
from structeg.linear.matrix import MANY_INPUTS, attribute_stiffness, dense_square, part_counts
from structeg.models.options import PRINTED, ModelOptions
from structeg.models.tagger.active import ActiveRoute, ActiveSet
from structeg.models.tagger.chain import MANY_STATES
from structeg.models.training_set import MatrixSet
from structeg.optim.eg_solver import EGSolver
from structeg.optim.fused.route import FusedRoute
from structeg.optim.general.route import GeneralRoute
from structeg.optim.problem.problem import Problem, Targets, define_problem
from structeg.optim.route import Route
from structeg.optim.solver import Solver
from structeg.solvers.marginals import FrankWolfeSolver, SMOSolver, SMOThenEGSolver
from structeg.solvers.printed import BatchSolver, CompactSolver, OnlineSolver
from structeg.training.options import RunOptions

_RIVALS: dict[str, type[Solver]] = {
    "online_eg": OnlineSolver,
    "batch_eg": BatchSolver,
    "compact_eg": CompactSolver,
    "smo": SMOSolver,
    "smo_eg": SMOThenEGSolver,
    "frank_wolfe": FrankWolfeSolver,
}
_ACTIVE_SWEEPS = (3,)  # A visit to a lattice costs far less than its share of the certificate.
_HINGE_SWEEPS = 1, 1, 1, 2, 2, 3, 3, 4  # The hinge's certificate costs as much as a sweep, and late sweeps gain little.
_FUSED_BATCH = 2048  # The fused route updates examples one by one, so this only sets how often Python has a turn.
SHARED_BATCH = 512  # For all ranks together. In longer steps they undo each other's work, and the gap stalls.
_GENERAL_BATCH = 64
_LARGEST_GPU_BATCH = 512
_GPU_PARTS = 2**22  # of a padded batch
_FEWEST_STEPS = 32
_FIRST_KAPPA = 2.0  # times C‖x‖², for vectors, all of which share all weights. From 0, κ would take passes to rise.
_LEAST_SINGLE_TOL = 1e-5  # Many dense inputs are multiplied in float32, unless `tol` is near its rounding.
_LEAST_FLOAT32_TOL = 1e-4  # The same for many sparse weights, which are also kept in float32.
_MANY_WEIGHTS = 8192
_BYTES_A_WEIGHT = 128  # w, its averages, the proximal term and the like
_MOST_MEMORY = 0.7  # of what is free. The rest is for a step's own buffers, and for the encoder.
_LARGEST_UNIT = 1e-9  # of the sums of features. With huge values among them, the small ones would be lost.


def choose_route(training_set: MatrixSet, options: ModelOptions, run_options: RunOptions) -> Route:
    """Choose how the solver reaches the data, and put the weights where that route needs them."""
    is_fused = _suits_kernels(training_set, options, run_options)
    if is_fused and _suits_active_route(training_set, options, run_options):
        return ActiveRoute(ActiveSet(training_set))
    if options.route == "active":
        raise InputError(
            "the active route is for a tagger of two labels or more under EG and the hinge, in one process on the CPU, "
            "without vectors, edge features or large attribute values"
        )
    training_set.allocate_weights()
    if is_fused:
        return training_set.fused_route()
    training_set.scorer.to(run_options.ranks.device)
    return _device_route(training_set, options, run_options) or GeneralRoute(training_set)


def new_solver(
    training_set: MatrixSet, route: Route, options: ModelOptions, run_options: RunOptions, C: float
) -> Solver:
    """Make the solver that the options name, at weights of 0."""
    weights = [("the weights", training_set.parameter)]
    group = run_options.ranks.group
    problem = define_problem(weights, len(training_set), C, options.objective, options.l1, options.dual_storage, group)
    is_fused = isinstance(route, FusedRoute)
    problem.cost = None if is_fused else training_set.costs  # The kernels take the costs from their corpus.
    if training_set.evidence:
        problem.targets = Targets.of(training_set.evidence, dual_sizes(training_set, route))
    solver: Solver
    if options.solver == "eg":
        adapt_to_features(problem, training_set, is_fused, options.tolerance)
        is_active = isinstance(route, ActiveRoute)
        solver = EGSolver(problem, options.tolerance, run_options.seed, may_change_strategy=not is_active)
        if is_active:
            solver.sweeps = _ACTIVE_SWEEPS
        elif is_fused and options.objective == "hinge" and _is_large_and_sparse(problem, training_set):
            solver.sweeps = _HINGE_SWEEPS
    else:
        printed = (options.step_size, options.start) if options.solver in PRINTED else ()
        solver = _RIVALS[options.solver](problem, options.tolerance, run_options.seed, *printed)
    if training_set.sample_weights is not None:
        solver.set_sample_weights(np.arange(len(training_set)), training_set.sample_weights)
    return solver


def adapt_to_features(problem: Problem, training_set: MatrixSet, is_fused: bool, tol: float) -> None:
    """Start the proximal term from the features' sizes, and choose the precision of products and weights."""
    matrix = training_set.scorer.matrix
    rows, columns = training_set.scorer.weight.shape
    if rows and (by_row := attribute_stiffness(matrix, rows)) is not None:  # An active set has no such rows.
        problem.weights.set_scales(torch.from_numpy(by_row.repeat(columns)).to(problem.weights.point.device))
    problem.weights.kappa = _FIRST_KAPPA * problem.C * dense_square(matrix)
    problem.well_scaled = not (len(matrix.values) or training_set.has_raw_vectors)
    problem.single_precision = is_fused and matrix.dense.size >= MANY_INPUTS and tol >= _LEAST_SINGLE_TOL
    allows_rounding = tol >= _LEAST_FLOAT32_TOL and not problem.weights.l1
    if is_fused and rows and allows_rounding and _is_large_and_sparse(problem, training_set):
        problem.weights.set_precision(torch.float32)


def _is_large_and_sparse(problem: Problem, training_set: MatrixSet) -> bool:
    """Tell whether one process trains many weights of attributes that have small values, on whole labels."""
    is_sparse = not training_set.scorer.matrix.dense.size and problem.weights.scales is None
    return (
        is_sparse
        and training_set.parameter.numel() > _MANY_WEIGHTS
        and problem.ranks.size == 1
        and not training_set.evidence
    )


def dual_sizes(training_set: MatrixSet, route: Route) -> Array:
    """Count each example's parts on this route."""
    return route.sizes if isinstance(route, FusedRoute) else training_set.scorer.dual_sizes()


def examples_per_step(training_set: MatrixSet, route: Route, run_options: RunOptions) -> int:
    """Return how many examples one process takes in a step."""
    processes = run_options.ranks.size
    if run_options.batch_size is not None:
        return run_options.batch_size
    if isinstance(route, FusedRoute):
        return _FUSED_BATCH if processes == 1 else max(SHARED_BATCH // processes, 32)
    if training_set.parameter.is_cpu:
        return _GENERAL_BATCH
    # A step's launches cost the same at any size, but few steps a pass need more passes.
    filling = _GPU_PARTS // max(int(training_set.scorer.dual_sizes().max()), 1)
    leaving_steps = len(training_set) // (_FEWEST_STEPS * processes)
    return max(min(filling, leaving_steps, _LARGEST_GPU_BATCH), _GENERAL_BATCH)


def _suits_kernels(training_set: MatrixSet, options: ModelOptions, run_options: RunOptions) -> bool:
    """Tell whether the CPU's fused kernels are to train it."""
    if options.route == "general" or options.backend or options.solver == "compact_eg":
        return False
    if training_set.evidence and training_set.evidence_needs_general_route:
        return False
    stays_on_cpu = run_options.ranks.size == 1 and (options.route == "fused" or not run_options.is_device_chosen)
    return run_options.ranks.device.type == "cpu" or stays_on_cpu


def _suits_active_route(training_set: MatrixSet, options: ModelOptions, run_options: RunOptions) -> bool:
    is_eligible = options.solver == "eg" and options.objective == "hinge" and run_options.ranks.size == 1
    if not is_eligible or options.route == "fused" or options.missed_cost or training_set.evidence:
        return False
    if training_set.sparse_states < (2 if options.route == "active" else MANY_STATES):
        return False
    return attribute_stiffness(training_set.scorer.matrix, training_set.model.shape[0]) is None


def _device_route(training_set: MatrixSet, options: ModelOptions, run_options: RunOptions) -> Route | None:
    """Return the device route if it suits the problem and the GPU, and works there."""
    scorer = training_set.scorer
    matrix = scorer.matrix
    is_eligible = options.route == "auto" and options.solver == "eg" and not (options.backend or options.dual_storage)
    if not is_eligible or training_set.evidence or run_options.ranks.size > 1:
        return None
    if not has_triton(scorer.weight) or scorer.weight.numel() >= 2**31:
        return None
    if (inference := scorer.device_inference()) is None:
        return None
    from structeg.optim.device.route import BYTES_A_PART, DeviceRoute, unit_for, works

    features = sum(array.nbytes for array in matrix if isinstance(array, np.ndarray))
    needed = features + BYTES_A_PART * part_counts(matrix).sum() + _BYTES_A_WEIGHT * scorer.weight.numel()
    sample_weights = training_set.sample_weights
    unit = unit_for(matrix, 1.0 if sample_weights is None else sample_weights.max())
    if needed > _MOST_MEMORY * free_bytes(scorer.weight.device) or unit > _LARGEST_UNIT:
        return None
    batch_size = examples_per_step(training_set, GeneralRoute(training_set), run_options)
    route = DeviceRoute(training_set, scorer, inference, batch_size, unit)
    return route if works(route, new_solver(training_set, route, options, run_options, options.C_values[0])) else None
