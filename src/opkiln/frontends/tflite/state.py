"""What a model keeps from call to call: variable tensors, and resources."""

from typing import Any

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.tflite.scope import TfliteScope, Variables, variable_key
from opkiln.frontends.tflite.syntax import ModelFile, TfliteOperation
from opkiln.graph import Builder, Value, dtypes


def resource_key(operation: TfliteOperation) -> str:
    """The name of a VAR_HANDLE's variable, which all subgraphs share."""
    return f"resource:{operation.options.get('container', '')}:{operation.options.get('shared_name', '')}"


def name_of(handle: Value) -> str:
    """A resource is a constant string: the name of its variable or table."""
    if handle.dtype != dtypes.string or not handle.is_constant or handle.rank:
        raise ModelError("a resource must come straight from the operator that names it")
    return ops.value_of(handle).item()


def initial_state(file: ModelFile, subgraph: int) -> dict[str, Any]:
    """Variable tensors at zero, and resources as CALL_ONCE leaves them: None if it assigns nothing."""
    operations = file.operations(subgraph)
    state: dict[str, Any] = {resource_key(each): None for each in operations if each.name == "VAR_HANDLE"}
    for number in file.reachable(subgraph):
        for index, info in enumerate(file.subgraphs[number].tensors):
            if info.is_variable:
                zero = "" if info.dtype == dtypes.string else info.encoding.zero_point
                state[variable_key(number, index)] = np.full(info.shape, zero, info.dtype)
    # Initialisers have no inputs, so running them now is the same as running them on the first call.
    calls = [each for each in operations if each.name == "CALL_ONCE"]
    initialisers = [number for call in calls for number in call.subgraphs]
    for number in dict.fromkeys(initialisers):
        with Builder() as builder:
            variables: Variables = {key: builder.input(x, np.shape(x)) for key, x in state.items()}
            TfliteScope(file, number, variables).run([])
            state = {key: builder.example(value) for key, value in variables.items()}
    return state
