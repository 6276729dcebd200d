name: onnx
provider: auto # migraphx, rocm, cuda or cpu
int8: false # weights
static_shapes: false # on the CPU too; a GPU always has them
