name: eager
attention: auto # flash, cudnn, efficient, unfused or mojo
fused_optimizer: true
