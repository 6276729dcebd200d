"""Custom operations for MAX graphs."""
