# @package _global_
stage: verify
