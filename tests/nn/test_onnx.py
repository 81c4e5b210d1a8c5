import math

import pytest
import torch

import structeg
from structeg import InputError

LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.crf = structeg.nn.CRF(5, labels=LABELS)
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, emissions, mask):
        chain = self.crf(emissions, mask)
        return chain.argmax(), chain.log_partition(), *chain.marginals()


class Stepwise(torch.nn.Module):
    def forward(self, emissions, mask):
        chain = structeg.LinearChain(emissions, emissions[:, 1:, None] * emissions[:, :-1, :, None].cos(), mask)
        return chain.max_score(), *chain.marginals()[:2]


@pytest.mark.parametrize("kind", [Decoder, pytest.param(Stepwise, marks=pytest.mark.slow)])
def test_onnxruntime_agrees_at_other_sizes(kind, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    module = kind().eval()
    sizes = {0: "batch", 1: "length"}
    example = torch.randn(2, 6, 5), torch.ones(2, 6, dtype=torch.bool)
    torch.onnx.export(module, example, tmp_path / "crf.onnx", dynamic_shapes=(sizes, sizes), verbose=False)
    session = runtime.InferenceSession(tmp_path / "crf.onnx")
    for batch, length in [(1, 1), (5, 3), (4, 700)]:
        emissions = 3 * torch.randn(batch, length, 5)
        mask = torch.rand(batch, length) < 0.8
        mask[0] = True
        mask[1:2] = False
        if kind is Decoder:
            emissions[2:3] = -math.inf
            emissions[~mask] = math.nan
        found = session.run(None, {"emissions": emissions.numpy(), "mask": mask.numpy()})
        for theirs, ours in zip(found, module(emissions, mask), strict=True):
            torch.testing.assert_close(torch.from_numpy(theirs), ours.detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.quick
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has removed it")
def test_tracing_is_refused_with_what_to_use():
    with pytest.raises(InputError, match=r"torch.jit.trace cannot .* torch.export"):
        torch.jit.trace(Decoder(), (torch.randn(2, 6, 5), torch.ones(2, 6, dtype=torch.bool)))
