"""Lowering a node to an operator that the user has registered."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.registry import Lowering
from opkiln.graph import Value
from opkiln.host import custom


def find(domain: str, name: str) -> Lowering | None:
    function = custom.find(domain, name)
    return None if function is None else partial(_lower, function)


def _lower(
    function: Callable[..., Any], inputs: list[Value | None], attributes: dict[str, Any], context: Any
) -> list[Value | None]:
    try:
        inspect.signature(function).bind(*inputs, **attributes)
    except TypeError as error:
        raise ModelError(f"the node does not fit the registered function: {error}") from error
    node = context.syntax
    results = ops.host(
        custom.call,
        *[x for x in inputs if x is not None],
        label=node.op_type,
        domain=node.domain,
        name=node.op_type,
        present=[x is not None for x in inputs],
        keywords=attributes,
    )
    return list(results)
