name: compile
attention: auto # flash, cudnn, efficient or written_out
capture: true # device graphs, on a GPU
