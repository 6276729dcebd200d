# @package _global_
stage: precompile
