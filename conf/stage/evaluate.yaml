# @package _global_
stage: evaluate
