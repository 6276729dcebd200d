# @package _global_
stage: kernels
