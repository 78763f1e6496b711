"""Accuracy on static and on hot variables, and the share of hot queries answered with a stale value."""

import datasets
import evaluate

from tricore_hf.metrics.formulas import mutation_scores


class MutationScores(evaluate.Metric):
    _compute = staticmethod(mutation_scores)

    def _info(self) -> evaluate.MetricInfo:
        columns = {
            "predictions": datasets.Value("int64"),
            "references": datasets.Value("int64"),
            "hot": datasets.Value("bool"),
            "earlier_values": datasets.List(datasets.Value("int64")),
        }
        inputs = "For each query: the predicted and the right id, and its `hot` and `earlier_values`."
        return evaluate.MetricInfo(__doc__, "", datasets.Features(columns), inputs)
