"""Starts `jax.distributed` for `train --distributed`."""

import logging
import os
import sys

import jax

from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log

CLUSTER_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
LOOPBACK_PREFIXES = ("127.", "localhost:", "[::1]:")


def initialize_distributed() -> None:
    """Joins the other hosts, as JAX detects them or as `CLUSTER_VARIABLES` describe them.

    JAX detects a TPU slice, Slurm and Open MPI. Only process 0 logs afterwards.
    """
    address, process_count, process_index = (os.environ.get(name, "") for name in CLUSTER_VARIABLES)
    variable_names = ", ".join(CLUSTER_VARIABLES)
    is_complete = address and process_count.isdecimal() and process_index.isdecimal()
    if (process_count or process_index) and not is_complete:
        raise UserError(f"--distributed needs all of {variable_names}; the last two are integers")

    # On CPUs, Gloo prints to file descriptor 1, which is reserved for results.
    sys.stdout = open(os.dup(1), "w", encoding="utf-8")  # noqa: SIM115
    os.dup2(2, 1)
    # The preemption service would take over SIGTERM, and no checkpoint would be saved.
    jax.config.update("jax_enable_preemption_service", False)
    if address.startswith(LOOPBACK_PREFIXES):
        # By default the coordinator listens on every interface.
        os.environ.setdefault("JAX_COORDINATOR_BIND_ADDRESS", address)

    try:
        if process_count:
            jax.distributed.initialize(
                coordinator_address=address,
                num_processes=int(process_count),
                process_id=int(process_index),
                cluster_detection_method="deactivate",
            )
        else:
            initialize_from_cluster()
    except (ValueError, RuntimeError) as error:
        raise UserError(f"--distributed failed ({error}); set {variable_names}") from None
    if jax.process_index() != 0:
        log.setLevel(logging.ERROR)


def initialize_from_cluster() -> None:
    """Joins the hosts that JAX detects, with every GPU that no other process shares.

    Under Slurm and Open MPI, JAX by default restricts each process to one GPU.
    """
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:  # As in JAX, Open MPI takes precedence.
        owns_visible_gpus = os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    elif "SLURM_NTASKS" in os.environ:
        is_one_per_host = os.environ["SLURM_NTASKS"] == os.environ.get("SLURM_STEP_NUM_NODES")
        # With --gpus-per-task, Slurm itself hides the other tasks' GPUs.
        owns_visible_gpus = is_one_per_host or "SLURM_GPUS_PER_TASK" in os.environ
    else:
        owns_visible_gpus = False
    if owns_visible_gpus and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        # An empty list sets no restriction. A list of ids would need the backend, to count them.
        jax.distributed.initialize(local_device_ids=[])
    else:
        jax.distributed.initialize()
