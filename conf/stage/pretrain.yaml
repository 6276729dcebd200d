# @package _global_
stage: pretrain
