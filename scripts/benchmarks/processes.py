"""Several processes on loopback."""

import tempfile

from scripts.benchmarks.common import data, fit, say
from structeg.models import checkpoints


def ranks() -> None:
    """CoNLL-2003, log, with the basic features: passes to converge, and each rank's duals."""
    for count in (1, 2, 4, 8):
        with tempfile.TemporaryDirectory() as folder:
            options = "--config", "crf", "--model.features", "basic", "--trainer.devices", count
            _, report = fit(folder, data("conll2003/train.txt"), *options)
            shares = checkpoints.read(checkpoints.last_in(folder))["optimizer_states"][0]["ranks"].values()
            largest = max(share["duals"]["theta"].nbytes for share in shares)
            say(
                f"{count} ranks: {report['passes']} passes, "
                f"{report['dual']:.2f} to {report['primal']:.2f}, duals {largest / 1e6:.1f} MB"
            )


BENCHMARKS = [ranks]
