"""Compiled programs on a device. This needs MAX's runtime, and not its compiler."""
