from mmvto_fast.bench.check import measure_accuracy, require_accuracy


def assert_right(candidate, formula, inputs, **options):
    """Outputs and gradients of `candidate` meet the project's accuracy rule; see `measure_accuracy`."""
    require_accuracy(measure_accuracy(candidate, formula, inputs, **options))
