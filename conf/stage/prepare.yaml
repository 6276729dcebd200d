# @package _global_
stage: prepare
