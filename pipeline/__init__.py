"""The stages: prepare, pretrain, sft and infer. They take plain dataclasses and any backend."""
