# @package _global_
stage: doctor
