name: eager
attention: auto # flash, cudnn, efficient or written_out
fused_optimizer: true
