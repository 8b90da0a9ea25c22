"""A softmax, as passes over its logits."""

import math

import torch

from fastfuzzy._compile.rewrites.writer import Writer
from fastfuzzy._logic import connectives, labels


def expanded(writer: Writer, logits: int, dim: int) -> int:
    op, classes = writer.op, (writer.form[logits].variables[dim],)
    atom = writer.form[logits].label
    if isinstance(atom, labels.Atom) and atom.dtype.itemsize < torch.float32.itemsize:
        logits = writer.stored(logits)  # the passes' gradients cancel, so they are rounded once
    peak = writer.peak(logits, classes, ())
    lowered = writer.less(logits, peak)  # so that large logits keep their digits
    own = writer.less(lowered, writer.log_sum(lowered, classes, ()))
    leads = writer.is_above(own, writer.number(math.log(0.6)))  # as only one class can
    others = writer.log_sum(op("select", leads, writer.never(), own), classes, ())
    return writer.connected(connectives.SOFTMAX, [own, leads, others])
