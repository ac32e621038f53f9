"""Running a step to measure it or to check it, and reporting what was found."""
