name: compile
attention: auto # flash, cudnn, efficient, written_out or mojo
capture: true # device graphs, on a GPU
