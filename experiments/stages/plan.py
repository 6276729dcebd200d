"""stage=plan: see `experiments/plan`."""

from tenfold.experiments.plan import run_plan
from tenfold.experiments.stages import Stage

STAGE = Stage(run_plan, order=60)
