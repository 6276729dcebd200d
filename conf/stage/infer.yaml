# @package _global_
stage: infer
