"""stage=report: see `experiments/report`."""

from tenfold.experiments.running.dispatch import report
from tenfold.experiments.running.recording import results_dir
from tenfold.experiments.stages import Stage

STAGE = Stage(lambda settings: report(results_dir(settings)), order=1000, is_command=True)
