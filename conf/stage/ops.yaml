# @package _global_
stage: ops
