"""Every name of torch's that is private, or not promised to stay. No other file uses one.

Where a name is gone, its stand-in gives the cautious answer, which leads to a slower route.
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Of a module's own attributes. The first are dicts, and the rest only describe those or its state.
READ_BY_A_MODULES_CALL = frozenset(
    (
        *("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks"),
        *("_backward_pre_hooks", "_backward_hooks"),
    )
)
UNREAD_BY_A_MODULES_CALL = frozenset(vars(torch.nn.Module())) - {
    "training",
    *READ_BY_A_MODULES_CALL,
}
HOOKS_OF_ALL_MODULES = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks", {})
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(path: str, otherwise: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return otherwise


def _perhaps(*_: Any) -> bool:
    return True


_has_storage = _find("_C._has_storage", lambda _: False)
_is_all_zeros = _find("Tensor._is_zerotensor", _perhaps)
_PRE_DISPATCH = _find("_C.DispatchKey.PreDispatch")
_is_key_included = (
    _perhaps
    if _PRE_DISPATCH is None
    else _find("_C._dispatch_tls_is_dispatch_key_included", _perhaps)
)
_dispatch_modes = _find("_C._len_torch_dispatch_stack", _perhaps)
_is_tracing = _find("_C._is_tracing", _find("jit.is_tracing", _perhaps))
_interpreters = _find("_C._functorch.get_interpreter_stack")
_top_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", _perhaps)
_TensorGuards = _find("_C._dynamo.guards.TensorGuards")
_NO_HOOKS = (Tensor.detach, lambda tensor: tensor)
_FakeTensor = _find("_subclasses.FakeTensor", ())
_make_wrapper = _find("Tensor._make_wrapper_subclass")
_forbid_addresses = _find("_C._set_throw_on_mutable_data_ptr")

_without_transforms = _find("_C._DisableFuncTorch", contextlib.nullcontext)
outside_transforms = _find(
    "_functorch.pyfunctorch.temporarily_clear_interpreter_stack", _without_transforms
)
# The public decorator imports the compiler, which takes seconds, so it waits for the call.
never_compiled = _find(
    "_disable_dynamo", lambda f: lambda *given: torch.compiler.disable(f)(*given)
)
without_torch_function = _find("_C.DisableTorchFunctionSubclass")
with_torch_function = _find("_C._EnableTorchFunction")
without_torch_dispatch = _find("_C._DisableTorchDispatch")
top_function_mode = _find("overrides._get_current_function_mode")
_has_global_hooks = _find("nn.modules.module._has_any_global_hook", _perhaps)
_frame_callback = _find("_C._dynamo.eval_frame.get_eval_frame_callback", _perhaps)
CAN_LACK_MEMORY = all(
    (_make_wrapper, _forbid_addresses, without_torch_function, without_torch_dispatch)
) and all((with_torch_function, top_function_mode))
_included_keys = _find("_C._dispatch_tls_local_include_set", _perhaps)
_excluded_keys = _find("_C._dispatch_tls_local_exclude_set", _perhaps)
with_dispatch_keys = _find("_C._ForceDispatchKeyGuard")
as_subclass = _find("Tensor._make_subclass")
CAN_PUT_OFF = all(
    (as_subclass, with_dispatch_keys, _perhaps not in (_included_keys, _excluded_keys))
)
unwatched = without_torch_dispatch or contextlib.nullcontext
assert_in_graph = _find("_assert_async", lambda condition, message: None)
keeps_the_graph = _find("_C._autograd._get_current_graph_task_keep_graph", _perhaps)
is_transforming = _find("_C._are_functorch_transforms_active", _perhaps)
current_stream = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def is_watched() -> bool:
    """Whether a tracer or a dispatch mode has to see each operation."""
    return _dispatch_modes() or _is_key_included(_PRE_DISPATCH) or _is_tracing()


def has_tangents() -> bool:
    """Whether forward-mode AD is under way."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_eager() -> bool:
    """Whether values can be read, and nothing is recording or transforming the operations."""
    # The two functions above, written out: every call asks this twice, and is often tiny.
    return not (
        is_dynamo_compiling()
        or is_transforming()
        or _dispatch_modes()
        or _is_key_included(_PRE_DISPATCH)
        or _is_tracing()
        or getattr(forward_ad, "_current_level", 0) >= 0
    )


def _is_eager_as_far_as_is_known() -> bool:
    probes = [probe for probe in _MODE_PROBES if probe is not _perhaps]
    return not (torch.compiler.is_compiling() or any(probe() for probe in probes))


_MODE_PROBES = (is_transforming, _dispatch_modes, _is_tracing)
_is_complete = _perhaps not in (*_MODE_PROBES, _is_key_included)
# For checks of the user's input, where the cautious answer would skip them.
seems_eager = (
    is_eager
    if _is_complete and hasattr(forward_ad, "_current_level")
    else _is_eager_as_far_as_is_known
)


def only_grad_and_vmap() -> bool:
    """Whether every active transform of `torch.func` is one of these two."""
    if _interpreters is None:
        return False
    return all(interpreter.key().name in ("Grad", "Vmap") for interpreter in _interpreters() or ())


def has_saved_tensor_hooks() -> bool:
    hooks = _top_hooks(False)
    return hooks is not None and hooks != _NO_HOOKS


def without_saved_tensor_hooks() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(*_NO_HOOKS)


@contextlib.contextmanager
def making_constants() -> Iterator[None]:
    """What is made inside belongs to no transform and no inference mode, and so may be kept."""
    with _without_transforms(), torch.inference_mode(False):
        yield


def dispatch_keys() -> tuple[Any, Any]:
    return _included_keys(), _excluded_keys()


def is_plain(tensor: Any) -> bool:
    """Whether the tensor's memory holds its values: not batched, lazily negated, meta and so on."""
    return (
        type(tensor) in PLAIN_TYPES
        and _has_storage(tensor)
        and not (tensor.is_meta or tensor.is_nested or tensor.is_neg() or _is_all_zeros(tensor))
    )


def layout_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether other arguments are just like these tensors, but for their values.

    It compares type, layout, dtype, device, `requires_grad` and the active dispatch keys. So it
    also sees autocast and all of `is_eager`'s modes, apart from Dynamo and forward-mode AD.
    """
    if _TensorGuards is None:
        return lambda *_: False
    sizes, strides = [[*each.shape] for each in tensors], [[*each.stride()] for each in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, _FakeTensor)


def version_of(tensor: Tensor) -> int | None:
    """How often it was changed in place, or None if torch does not count."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


# `version_of`, with no Python, for a tensor that is not an inference tensor.
counted_version = operator.attrgetter("_version") if hasattr(Tensor, "_version") else version_of


def versions_of(tensors: Sequence[Tensor]) -> list[int | None]:
    try:
        return [*map(counted_version, tensors)]
    except RuntimeError:  # a tensor of inference mode counts none
        return [*map(version_of, tensors)]


def without_memory(kind: type[Tensor], shape: Any, strides: Any, like: Tensor) -> Any:
    """A tensor that has only a layout. Asking for its address raises."""
    tensor = _make_wrapper(kind, shape, strides, dtype=like.dtype, device=like.device)
    _forbid_addresses(tensor)
    return tensor


def is_inside_compiled_code() -> bool:
    """Also between its graphs, where Python runs as usual."""
    return is_dynamo_compiling() or _frame_callback() is not None


def is_asked_by_dynamo() -> bool:
    """Within a `__bool__`: before 2.13 Dynamo tests the truth of whatever the user's code calls."""
    if is_dynamo_compiling():  # then it follows a test that the user wrote
        return False
    asker = sys._getframe(2)
    module, function = asker.f_globals.get("__name__"), asker.f_code.co_name
    return (module, function) == ("torch._dynamo.symbolic_convert", "call_function")


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether a call of the module runs more than its class's `forward`."""
    own = vars(module)
    return "forward" in own or any(own.get(name, True) for name in _HOOKS) or _has_global_hooks()


def is_address_error(error: RuntimeError) -> bool:
    """Whether something asked for the address of a tensor that is `without_memory`."""
    return str(error).startswith("Cannot access data pointer of Tensor")


def has_compiler() -> bool:
    """Whether the compiler has been imported. Until then nothing can have been compiled."""
    return "torch._dynamo" in sys.modules


def submodules_of(module: torch.nn.Module) -> dict[str, Any]:
    """Several times quicker than an attribute."""
    return vars(module).get("_modules", {})


def is_static(number: float) -> bool:
    """False for a number or a size that a compiler has made a symbol of."""
    from torch.fx.experimental import symbolic_shapes  # slow to import

    return hasattr(symbolic_shapes, "has_static_value") and symbolic_shapes.has_static_value(number)


def as_constant(number: float) -> float:
    """A compiler's symbol becomes its present value, which the graph is then guarded on."""
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes.guard_scalar(number)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its Python wrapper, which only prepares for `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
