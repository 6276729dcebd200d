# @package _global_
stage: profile
