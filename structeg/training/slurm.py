"""Lets a job that SLURM requeues go on from its own checkpoint, under the same command."""

import logging
import os
import subprocess
import zlib

from structeg.io.state import Json


def job(config: str, is_requeued: bool = False) -> Json | None:
    """What a checkpoint notes of the job that saved it. One job may run several fits, which the config tells apart."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    return {"id": _job_id(), "config": zlib.crc32(config.encode()), "restarts": restarts, "requeued": is_requeued}


def is_restart(saved: Json | None, config: str) -> bool:
    """Whether this is the fit that noted `saved`, started again by SLURM."""
    now = job(config)
    if saved is None or now is None or any(saved[name] != now[name] for name in ("id", "config")):
        return False
    return saved["requeued"] or saved["restarts"] < now["restarts"]


def requeue() -> None:
    """Training goes on until SLURM ends the job."""
    try:
        subprocess.run(["scontrol", "requeue", _job_id()], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        logging.getLogger("structeg").warning("the job could not be requeued: %s", error)


def _job_id() -> str:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    return os.environ["SLURM_JOB_ID"]
