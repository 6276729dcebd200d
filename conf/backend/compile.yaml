name: compile
attention: auto # flash, cudnn, efficient, written_out or mojo
capture: null # device graphs; unset: where they pass their probe
