"""Finds where the imported `ltn` differs from the LTNtorch whose behaviour we reproduce."""

from typing import Any

from fastfuzzy._ltn_source import swaps
from fastfuzzy._ltn_source.digests import digest_of

VERSION = "1.0.2"

# The digest of each function that we stand in for, in that version.
DIGESTS = {
    "core.Connective.__call__": "1faf3dec67fd2bbc",
    "core.Quantifier.__call__": "2546f5b0266cb3ca",
    "core.Predicate.forward": "0664e281382ef7d2",
    "core.Function.forward": "11521279d66d9e09",
    "core.Quantifier.compute_mask": "303b53d934079861",
    "core.Quantifier.transpose_vars": "3ad1c105a26686cc",
    "core.LTNObject.__init__": "0e38b8c8d48d1984",
    "core.LTNObject.shape": "c12b8d2324361593",
    "core.process_ltn_objects": "038f4dcd2bc44608",
    "fuzzy_ops.pi_0": "3009bddf057682da",
    "fuzzy_ops.pi_1": "64d911e93000f119",
    "fuzzy_ops.check_values": "3e28672c894baef0",
    "fuzzy_ops.check_mask": "ebde6fdb3d3d5d7e",
    "fuzzy_ops.NotStandard.__call__": "15ae2f679480f7f4",
    "fuzzy_ops.NotGodel.__call__": "b468f07a645475ca",
    "fuzzy_ops.AndMin.__call__": "b332a775bfc0e2f4",
    "fuzzy_ops.AndProd.__call__": "17f253ba899d449a",
    "fuzzy_ops.AndLuk.__call__": "7fe0fa2438d930ff",
    "fuzzy_ops.OrMax.__call__": "c64e3949eab2d5e8",
    "fuzzy_ops.OrProbSum.__call__": "755c07bdc1ed95f0",
    "fuzzy_ops.OrLuk.__call__": "3016895b2d163fa0",
    "fuzzy_ops.ImpliesKleeneDienes.__call__": "efcef29e5723910e",
    "fuzzy_ops.ImpliesGodel.__call__": "6201ec4b3a341ad3",
    "fuzzy_ops.ImpliesReichenbach.__call__": "dec285efb30cd288",
    "fuzzy_ops.ImpliesGoguen.__call__": "9826ffc40d25d570",
    "fuzzy_ops.ImpliesLuk.__call__": "ec971a28668a8712",
    "fuzzy_ops.Equiv.__call__": "dbd3d127ad49fee3",
    "fuzzy_ops.AggregMin.__call__": "a955d3099133405e",
    "fuzzy_ops.AggregMean.__call__": "b5b80b1ced9080f2",
    "fuzzy_ops.AggregPMean.__call__": "31085d171349029a",
    "fuzzy_ops.AggregPMeanError.__call__": "a6c0a1b7ea6f99c8",
    "fuzzy_ops.SatAgg.__call__": "2ce1cd4d4d3cc651",
}

_PI_0, _PI_1 = "fuzzy_ops.pi_0", "fuzzy_ops.pi_1"
_CHECK_MASK, _CHECK_VALUES = "fuzzy_ops.check_mask", "fuzzy_ops.check_values"
_GROUNDING = ("core.process_ltn_objects", "core.LTNObject.__init__", "core.LTNObject.shape")
_GUARDING = ("core.Quantifier.compute_mask", "core.Quantifier.transpose_vars")
# What each method calls, and our replacement would go round.
_HELPERS = {
    "core.Connective.__call__": (_CHECK_VALUES, *_GROUNDING),
    "core.Quantifier.__call__": (_CHECK_VALUES, *_GROUNDING, *_GUARDING),
    "core.Predicate.forward": _GROUNDING,
    "core.Function.forward": _GROUNDING,
    "fuzzy_ops.AndProd.__call__": (_PI_0,),
    "fuzzy_ops.OrProbSum.__call__": (_PI_1,),
    "fuzzy_ops.ImpliesReichenbach.__call__": (_PI_0, _PI_1),
    "fuzzy_ops.ImpliesGoguen.__call__": (_PI_0,),
    "fuzzy_ops.AggregMin.__call__": (_CHECK_MASK,),
    "fuzzy_ops.AggregMean.__call__": (_CHECK_MASK,),
    "fuzzy_ops.AggregPMean.__call__": (_PI_0, _CHECK_MASK),
    "fuzzy_ops.AggregPMeanError.__call__": (_PI_1, _CHECK_MASK),
    "fuzzy_ops.SatAgg.__call__": (_CHECK_VALUES,),
}
# All that the patch replaces or fuses.
METHODS = [path for path in DIGESTS if path.endswith((".__call__", ".forward"))]
# The adapter's modules cannot run without these, whatever they hold.
_ESSENTIALS = (
    *("LTNObject", "Variable", "Constant", "core.LambdaModel", "core.undiag"),
    *("fuzzy_ops.UnaryConnectiveOperator", "fuzzy_ops.BinaryConnectiveOperator"),
)


def is_stock(path: str, function: Any) -> bool:
    """Whether this function is the one that LTNtorch has at this path."""
    module = swaps.find(path.partition(".")[0])
    return path in DIGESTS and module is not None and digest_of(function, module) == DIGESTS[path]


def affecting(method: str) -> list[str]:
    """The paths of whichever of a method and its helpers are edited or missing."""
    paths = (method, *_HELPERS.get(method, ()))
    return [path for path in paths if not is_stock(path, swaps.find_unpatched(path))]


def missing_essentials() -> list[str]:
    return [path for path in _ESSENTIALS if swaps.find(path) is None]
