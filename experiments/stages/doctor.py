"""stage=doctor: see `experiments/doctor`."""

from tenfold.experiments.doctor import run_doctor
from tenfold.experiments.stages import Stage

STAGE = Stage(run_doctor, order=10, uses_backend=False)
