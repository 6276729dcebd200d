name: eager
attention: auto # flash, cudnn, efficient, written_out or mojo
fused_optimizer: true
