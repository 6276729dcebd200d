# @package _global_
stage: sft
