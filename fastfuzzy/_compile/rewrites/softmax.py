"""A softmax, as passes over its logits."""

import math

from fastfuzzy._compile.rewrites.writer import Writer
from fastfuzzy._logic import connectives


def expanded(writer: Writer, logits: int, dim: int) -> int:
    op, classes = writer.op, (writer.form[logits].variables[dim],)
    lowered = writer.less(
        logits, writer.peak(logits, classes, ())
    )  # so that large ones keep digits
    own = writer.less(lowered, writer.log_sum(lowered, classes, ()))
    leads = writer.is_above(own, writer.number(math.log(0.6)))  # as only one class can
    others = writer.log_sum(op("select", leads, writer.never(), own), classes, ())
    return writer.connected(connectives.SOFTMAX, [own, leads, others])
