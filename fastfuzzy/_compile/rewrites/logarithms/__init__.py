"""A formula's logarithm, as a form that never holds a truth which could underflow.

Each subformula gets the logarithms of its truth and of its falsity, so that negation only swaps
them. What no reader needs is dropped with the rest of the unread form.
"""

from fastfuzzy._compile.rewrites.logarithms.sides import Logarithms
from fastfuzzy._compile.rewrites.writer import FAR, Writer


def of(writer: Writer, top: int) -> int:
    """A truth of 0 passes no gradient back."""
    found = writer.total(Logarithms(writer).of(top).truth)
    is_finite = writer.is_above(found, writer.number(-FAR))
    gated = writer.op("select", is_finite, found, writer.op("detach", found))
    return writer.in_order(gated, writer.form[top].variables)
