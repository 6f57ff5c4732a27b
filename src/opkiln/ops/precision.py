"""Mixed precision: products of float32 operands, done in a narrower type."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import wraps
from typing import Concatenate, ParamSpec

from opkiln.graph import DType, Value, dtypes
from opkiln.ops.arithmetic import cast
from opkiln.system import interrupts

P = ParamSpec("P")
_product_type: ContextVar[DType] = ContextVar("product_type", default=dtypes.float32)


def narrow_products(dtype: DType) -> AbstractContextManager[None]:
    """Matmuls and convolutions built in the block round their operands and results to `dtype`."""
    return interrupts.setting(_product_type, dtype)


def may_narrow(
    product: Callable[Concatenate[Value, Value, P], Value],
) -> Callable[Concatenate[Value, Value, P], Value]:
    """Makes a function that builds a product obey `narrow_products`."""

    @wraps(product)
    def build(a: Value, b: Value, /, *args: P.args, **kwargs: P.kwargs) -> Value:
        if not a.dtype == b.dtype == dtypes.float32:
            return product(a, b, *args, **kwargs)
        dtype = _product_type.get()
        result = product(cast(a, dtype), cast(b, dtype), *args, **kwargs)
        return cast(result, dtypes.float32)

    return build
