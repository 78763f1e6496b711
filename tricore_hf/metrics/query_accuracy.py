"""The share of queries that are answered right."""

import datasets
import evaluate

from tricore_hf.metrics.formulas import query_accuracy


class QueryAccuracy(evaluate.Metric):
    _compute = staticmethod(query_accuracy)

    def _info(self) -> evaluate.MetricInfo:
        columns = {"predictions": datasets.Value("int64"), "references": datasets.Value("int64")}
        inputs = "One predicted and one right token id for each query."
        return evaluate.MetricInfo(__doc__, "", datasets.Features(columns), inputs)
