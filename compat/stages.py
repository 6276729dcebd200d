"""The lists of stages, from before each described itself."""

from tenfold.experiments.stages import stage_info, stages_that

STAGES = tuple(stages_that())
BACKEND_FREE_STAGES = tuple(stages_that(lambda stage: not stage.uses_backend))
TIMED_STAGES = tuple(stages_that(lambda stage: stage.is_timed))
RUNNERS = {name: stage_info(name).run for name in stages_that(lambda stage: not stage.is_command)}
