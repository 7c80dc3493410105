"""The callable that submitit runs for one config. Importing it requires submitit."""

import os
import signal
import sys
from dataclasses import dataclass
from functools import partial

from submitit.helpers import Checkpointable

from tta_methods.benchmark.sweeps.slurm import is_job_running
from tta_methods.benchmark.sweeps.worker import EntryPoint

SIGNAL_EXIT_OFFSET = 128  # the exit status after signal N is 128 + N


@dataclass
class Job(Checkpointable):
    """A Slurm job. It is requeued unchanged after a timeout or pre-emption, since a run finds its checkpoint.

    Attributes:
        main: The command line's entry point.
        arguments: The arguments of `tta-bench run`.
        working_directory: The base of the config's relative paths, regardless of sbatch's --chdir.
    """

    main: EntryPoint
    arguments: list[str]
    working_directory: str

    def __call__(self) -> None:
        os.chdir(self.working_directory)
        signal.signal(signal.SIGTERM, partial(_handle_sigterm, os.getpid()))
        status = self.main(["run", *self.arguments])
        # The run's handler has saved a checkpoint. Forward the signal to the handler that requeues.
        if status - SIGNAL_EXIT_OFFSET in (signal.SIGUSR2, signal.SIGTERM):
            signal.raise_signal(status - SIGNAL_EXIT_OFFSET)
        if status:
            sys.exit(status)


def _handle_sigterm(job_pid: int, signal_number: int, _frame: object) -> None:
    """Requeue after pre-emption, and terminate after cancellation. submitit ignores SIGTERM in both cases.

    During a pre-emption's GraceTime the job's state is RUNNING, and Slurm does not requeue a job that exits
    within it. `scancel`, and a requeue by Slurm itself, change the state before they send SIGTERM.
    """
    if os.getpid() == job_pid:  # forked workers inherit this handler
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # requeuing sends another SIGTERM
        if is_job_running(os.environ["SLURM_JOB_ID"]):
            signal.raise_signal(signal.SIGUSR2)  # submitit's handler requeues the job and exits
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
