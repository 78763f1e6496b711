"""The loss per token, and its exponential."""

import datasets
import evaluate

from tricore_hf.metrics.formulas import perplexity


class Perplexity(evaluate.Metric):
    _compute = staticmethod(perplexity)

    def _info(self) -> evaluate.MetricInfo:
        columns = {"nats": datasets.Value("float64"), "tokens": datasets.Value("int64")}
        inputs = "For each text: its summed loss in nats, and its number of scored tokens."
        return evaluate.MetricInfo(__doc__, "", datasets.Features(columns), inputs)
