# @package _global_
stage: report
