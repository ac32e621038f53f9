"""The policy `auto`: keeping as much as each forward has room for."""
