# @package _global_
stage: plan
