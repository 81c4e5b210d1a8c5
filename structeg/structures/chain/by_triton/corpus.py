"""Inference for one chain of a corpus on the device route, with the parts laid out as `chain/corpus.py` has them."""

import triton
import triton.language as tl

from structeg.kernels.tiles import Pointer, Scalar, Task
from structeg.structures.chain.by_triton import narrow
from structeg.structures.chain.by_triton.narrow import Parts, Row
from structeg.structures.corpus import DeviceInference


@triton.jit
def _parts(rows: Pointer, length: Scalar, count: Scalar, K: Scalar) -> Parts:
    return Parts(rows, rows + length * K, rows + (count - 2) * K, rows + (count - 1) * K)


@triton.jit
def _infer(
    scores: Pointer,
    out: Pointer,
    notes: Pointer,
    length: Scalar,
    count: Scalar,
    K: Scalar,
    TASK: tl.constexpr,
) -> Scalar:
    row = Row(_parts(scores, length, count, K), scores, scores, notes, K, length < 0, length >= 0, length >= 0)
    first = length * 0
    alpha, last, shift, _ = narrow.forward(row, first, length, narrow.one_hot(0, TASK), first - 1, TASK.gradient, TASK)
    value, _, used = narrow.close(row, alpha, shift, last, TASK)
    if TASK.gradient:
        marginals = _parts(out, length, count, K)
        narrow.write_end(row, marginals, used, last, TASK)
        narrow.backward(row, marginals, first, length, used, TASK)
    return value


def inference(count: int, is_stepwise: bool) -> DeviceInference | None:
    if count > narrow.MOST_LABELS:
        return None
    lanes = narrow.lanes_for(count)
    task = Task(double=True, stepwise=is_stepwise, rows=lanes)
    return DeviceInference(_infer, task, narrow.warps_for(lanes, True), narrow.NOTES.value * lanes)
