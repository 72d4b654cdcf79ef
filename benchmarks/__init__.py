"""The benchmark suites, the tools for their rows, and the static kernel report."""
