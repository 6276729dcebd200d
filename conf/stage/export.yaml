# @package _global_
stage: export
