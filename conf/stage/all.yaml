# @package _global_
stage: all
