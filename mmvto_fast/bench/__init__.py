"""The measuring harness behind `bench`, `doctor`, `compare`, `plan` and `benchmarks/`.

A contender runs a `case`, which gives a trial; `check` judges its results; `timing` turns trials into `rows`.
"""
