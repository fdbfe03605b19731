import os
from unittest import mock

import jax
import pytest
from jax._src import clusters, distributed

from seq2seq_jax.cli.distributed import initialize_from_cluster

SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "0",
}
OPEN_MPI = {
    "OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1234",
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_COMM_WORLD_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
    "OMPI_COMM_WORLD_LOCAL_RANK": "0",
}
SLURM_TWO_PER_HOST = SLURM | {"SLURM_NTASKS": "4", "SLURM_LOCALID": "1"}
OPEN_MPI_TWO_PER_HOST = OPEN_MPI | {
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
}


@pytest.mark.parametrize(
    ("environment", "expected_visible_gpus"),
    [
        (SLURM, "all"),
        (SLURM_TWO_PER_HOST, "1"),
        (SLURM_TWO_PER_HOST | {"SLURM_GPUS_PER_TASK": "1"}, "all"),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
        (OPEN_MPI, "all"),
        (OPEN_MPI_TWO_PER_HOST, "1"),
        (SLURM | OPEN_MPI_TWO_PER_HOST, "1"),
    ],
)
def test_cluster_process_gets_the_gpus_that_it_does_not_share(
    monkeypatch, environment, expected_visible_gpus
):
    """Runs JAX's own detection, with the TPU and Kubernetes detectors and the network removed."""
    config_updates = {}
    state = distributed.State()
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.setattr(
        clusters.ClusterEnv, "_cluster_types", [clusters.OmpiCluster, clusters.SlurmCluster]
    )
    monkeypatch.setattr(distributed, "_jax", mock.Mock())
    monkeypatch.setattr(distributed.config, "update", config_updates.__setitem__)
    monkeypatch.setattr(jax.distributed, "initialize", state.initialize)

    initialize_from_cluster()

    assert state.process_id == 1
    assert config_updates.get("jax_cuda_visible_devices", "all") == expected_visible_gpus
