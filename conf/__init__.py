"""The command line: Hydra composes the YAML files here, and the dataclasses beside the code check the result."""
