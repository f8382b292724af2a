"""Which rank this process is. The one place that looks at the process group and the environment."""

import os
from typing import Any

import torch.distributed

from shards.checks import whole
from shards.errors import OptionError

_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def from_arguments(rank: int | None, world_size: int | None, mesh: Any) -> tuple[int, int] | None:
    """Return the rank and the number of ranks that a Stream's arguments name, if they do."""
    if (rank is None) != (world_size is None):
        raise OptionError("Give both rank and world_size, or neither.")
    if mesh is None:
        if rank is None:
            return None
        return whole("rank", rank, 0), whole("world_size", world_size, rank + 1)
    if rank is not None:
        raise OptionError("Give mesh, or rank and world_size, but not both.")
    if not hasattr(mesh, "get_coordinate") or mesh.ndim != 1:
        raise OptionError(
            'mesh takes the data-parallel dimension of a DeviceMesh, such as mesh["dp"]; got '
            f"{mesh!r}. If several dimensions split the data, flatten those into one."
        )
    if (coordinate := mesh.get_coordinate()) is None:
        raise OptionError(f"This process is not in {mesh!r}.")
    return int(coordinate[0]), int(mesh.size())


def look_up() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    variables = dict(os.environ)
    # A batch script sees the job's task count, but only srun starts that many processes.
    if "SLURM_JOB_ID" in variables and not variables.keys() & {"SLURM_STEP_ID", "SLURM_STEPID"}:
        variables.pop("SLURM_PROCID", None)
    if _is_in_srun_terminal(variables):
        variables.pop("SLURM_PROCID", None)
        variables.pop("PMI_RANK", None)
    for rank, size in _VARIABLES:
        if rank in variables and size in variables:
            if (
                variables[rank].isdigit()
                and variables[size].isdigit()
                and int(variables[rank]) < int(variables[size])
            ):
                return int(variables[rank]), int(variables[size])
            raise OptionError(
                f"{rank}={variables[rank]} is no rank among {size}={variables[size]}."
            )
    if variables.get("WORLD_SIZE", "1") != "1":
        raise OptionError(
            f"WORLD_SIZE is {variables['WORLD_SIZE']} but RANK is not set. Start the process group "
            "before the stream is used, or give it rank and world_size. With Lightning, ask for "
            "len(loader) only inside a hook, such as configure_optimizers."
        )
    return 0, 1


def _is_in_srun_terminal(variables: dict[str, str]) -> bool:
    """Under `srun -n8 --pty bash`, only the first task has the terminal and runs the program."""
    if "SLURM_PTY_PORT" not in variables or variables.get("SLURM_PROCID") != "0":
        return False
    try:  # The tasks of another srun in that shell inherit the variable, but not the terminal.
        return os.readlink(f"/proc/{variables['SLURM_TASK_PID']}/fd/0").startswith("/dev/pts/")
    except (KeyError, OSError):
        return True
