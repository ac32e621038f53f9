"""Running or tracing a step to learn its memory or to check it, and reporting what was found."""
