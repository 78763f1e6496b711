"""The loss in a unit that does not depend on the tokenizer."""

import datasets
import evaluate

from tricore_hf.metrics.formulas import bits_per_byte


class BitsPerByte(evaluate.Metric):
    _compute = staticmethod(bits_per_byte)

    def _info(self) -> evaluate.MetricInfo:
        columns = {"nats": datasets.Value("float64"), "byte_counts": datasets.Value("int64")}
        inputs = "For each text: its summed loss in nats, and the UTF-8 bytes of its scored tokens."
        return evaluate.MetricInfo(__doc__, "", datasets.Features(columns), inputs)
