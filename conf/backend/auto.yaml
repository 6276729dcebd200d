name: auto
among: eager compile triton max onnx
again: false # measure anew
