name: compile
attention: auto # flash, cudnn, efficient, unfused or mojo
capture: null # CUDA graphs; unset: where they pass their probe
