"""A report is that of the user's own scorer, also where a shortcut has taken it for plainer than it is."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from structeg import InputError
from structeg.lightning import EGModule
from structeg.nn import CRF
from tests.toys import trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|not converged|exists and is not)")
GENERATOR = torch.Generator().manual_seed(0)
GOLD = torch.randint(3, (24, 6), generator=GENERATOR)
FEATURES = nn.functional.one_hot(GOLD) + 0.4 * torch.randn(24, 6, 3, generator=GENERATOR)


class Bent(nn.Module):
    def __init__(self, bend):
        super().__init__()
        self.linear, self.crf, self.bend = nn.Linear(3, 3), CRF(3), bend

    def forward(self, features):
        return self.crf(self.bend(self.linear(features)))


def with_prior():
    """Beside such large features, the prior looks like rounding at random weights."""
    return Bent(lambda scores: scores + torch.tensor([0.0, 0.5, -0.5]) * (1 + GOLD[0, :, None] % 2) / 2)


def fitted(module, features, fitting, **options):
    fitting.fit(module, DataLoader(list(zip(features, GOLD)), 12), **options)
    return module.report


@torch.no_grad()
def primal_of(module, features):
    settings = module.hparams
    weights = torch.cat([parameter.flatten() for parameter in module.parameters()])
    return float(weights @ weights / 2 + settings.C * module.scorer(features).loss(GOLD, settings.objective).sum())


@pytest.mark.parametrize("objective", ["log", "hinge"])
def test_training_goes_on_without_a_shortcut_that_the_scorer_belies(objective, caplog):
    module, features = EGModule(with_prior(), objective=objective, tol=0.01), FEATURES * 1e5
    report = fitted(module, features, trainer())
    assert "so EG now calls it at every step" in caplog.text
    assert report.converged
    assert report.primal == pytest.approx(primal_of(module, features), rel=1e-5)
    general = fitted(EGModule(with_prior(), objective=objective, tol=0.01, route="general"), features, trainer())
    assert max(report.dual, general.dual) <= min(report.primal, general.primal)


def test_a_run_that_ends_early_has_the_scorers_primal_and_resumes(tmp_path):
    module, features, fitting = EGModule(with_prior(), objective="log"), FEATURES * 1e5, trainer(max_epochs=4)
    report = fitted(module, features, fitting)
    assert not report.converged
    assert report.primal == pytest.approx(primal_of(module, features), rel=1e-5)
    fitting.save_checkpoint(tmp_path / "early.ckpt")
    module = EGModule(with_prior(), objective="log")
    report = fitted(module, features, trainer(), ckpt_path=tmp_path / "early.ckpt")
    assert report.converged
    assert report.primal == pytest.approx(primal_of(module, features), rel=1e-5)


def test_a_clamp_is_refused_if_it_binds_and_keeps_the_shortcut_if_not():
    features = nn.functional.normalize(FEATURES, dim=2)
    module = EGModule(Bent(lambda scores: scores.clamp(-6, 6)), C=100, objective="log")
    with pytest.raises(InputError, match="not linear"):
        fitted(module, features, trainer())
    assert module.report is None
    module, fitting = EGModule(Bent(lambda scores: scores.clamp(-600, 600)), C=100, objective="log"), trainer()
    report = fitted(module, features, fitting)
    assert module._run.shortcut is not None
    assert report.converged
    assert report.primal == pytest.approx(primal_of(module, features), rel=1e-5)
