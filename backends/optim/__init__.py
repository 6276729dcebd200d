"""The update rule, what it does to each parameter, and the step loop that every trainer runs."""
