"""Damaged models of one node, so that every operator gets its share."""

import random
import typing
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opkiln.conformance import suite
from opkiln.frontends.onnx import operators, registry  # noqa: F401 (importing `operators` fills the registry)
from opkiln.frontends.onnx.limits import NEWEST_OPSETS
from robustness.mutants import NUMBERS

DTYPES = [np.float32, np.float32, np.int64, np.int32, np.float16, np.float64, np.uint8, np.int8, bool, object]
SMALL_NUMBERS = [-1, 0, 1, 1, 2, 2, 3, 4]


def operator_mutant(seed):
    """A damaged case of the built-in suite or, for an operator that has none, a random node."""
    rng = random.Random(seed)
    domain, name = rng.choice(sorted(registry.OPERATORS))
    if cases := _cases().get((domain, name)):
        model = _with_stored_feeds(rng.choice(cases), rng)
        for _ in range(rng.choice([1, 1, 2, 3])):
            rng.choice(MUTATIONS)(model, model.graph.node[-1], rng)
    else:
        model = _random_node(domain, name, rng)
    return model.SerializeToString()


@cache
def _cases():
    by_operator = {}
    for case in suite.cases():
        node = onnx.load_from_string(case.model).graph.node[-1]
        by_operator.setdefault((node.domain, node.op_type), []).append(case)
    return by_operator


def _with_stored_feeds(case, rng):
    """Integers are stored, since made-up ones would seldom be a valid shape or axis."""
    model = onnx.load_from_string(case.model)
    for name, x in case.data_sets[0].feeds.items():
        if isinstance(x, np.ndarray) and x.dtype.kind == "i" and rng.random() < 0.8:
            model.graph.initializer.append(numpy_helper.from_array(x, name))
    return model


def _random_node(domain, name, rng):
    operator = rng.choice(registry.OPERATORS[domain, name])
    node = helper.make_node(name, [], ["y"], domain=domain)
    graph = helper.make_graph([node], "g", [], [onnx.ValueInfoProto(name="y")])
    opsets = {"": NEWEST_OPSETS[""], domain: operator.since}
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()])
    node = model.graph.node[0]
    for _ in range(rng.randrange(operator.function.__code__.co_argcount + 1) + rng.choice([1, 1, 1, 5])):
        node.input.append(_new_input(model, rng, np.float32 if rng.random() < 0.6 else None))
    for attribute, annotation in operator.attribute_types.items():
        if rng.random() < 0.7:
            node.attribute.append(_attribute(attribute, annotation, rng))
    return model


def _new_input(model, rng, dtype=None):
    name, dtype = f"new{len(model.graph.input)}", np.dtype(dtype or rng.choice(DTYPES))
    shape = rng.choices([0, 1, 2, 2, 2, 2, 3, 4], k=rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5]))
    model.graph.input.append(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
    )
    if dtype == np.int64 and rng.random() < 0.5:
        numbers = rng.choices(rng.choice([NUMBERS, SMALL_NUMBERS]), k=int(np.prod(shape)))
        model.graph.initializer.append(numpy_helper.from_array(np.array(numbers, dtype).reshape(shape), name))
    return name


def _attribute(name, annotation, rng):
    """Of the annotated type, as a rule."""
    numbers = NUMBERS if rng.random() < 0.2 else SMALL_NUMBERS
    values = {
        int: lambda: rng.choice(numbers),
        float: lambda: rng.choice([0.0, 0.5, -1.0, 3.0, np.inf, np.nan]),
        str: lambda: rng.choice(["", "text", "Relu", "NONE"]),
        np.ndarray: lambda: numpy_helper.from_array(np.ones(rng.randrange(3), np.float32)),
    }
    if type(None) in typing.get_args(annotation):
        annotation = typing.get_args(annotation)[0]
    members = typing.get_args(annotation)
    kind = members[0] if members else annotation
    if kind not in values or rng.random() < 0.03:
        kind = rng.choice(list(values))
    value = [values[kind]() for _ in range(rng.randrange(1, 5))] if members else values[kind]()
    return helper.make_attribute(name, value)


def _replace_input(model, node, rng):
    if node.input:
        node.input[rng.randrange(len(node.input))] = "" if rng.random() < 0.1 else _new_input(model, rng)


def _change_rank(model, node, rng):
    if model.graph.input and (shape := rng.choice(model.graph.input).type.tensor_type.shape).dim:
        if rng.random() < 0.5:
            shape.dim.add().dim_value = rng.randrange(3)
        else:
            del shape.dim[rng.randrange(len(shape.dim)) :]


def _change_arity(model, node, rng):
    match rng.randrange(3):
        case 0:
            del node.input[-1:]
        case 1:
            node.input.append(_new_input(model, rng))
        case 2:
            node.output.append(f"more{len(node.output)}")
            model.graph.output.add().name = node.output[-1]


def _set_attribute(model, node, rng):
    operator = rng.choice(registry.OPERATORS[node.domain, node.op_type])
    name, annotation = rng.choice([*operator.attribute_types.items(), ("x", int)])
    _remove_attribute(node, name)
    node.attribute.append(_attribute(name, annotation, rng))


def _drop_attribute(model, node, rng):
    if node.attribute:
        _remove_attribute(node, rng.choice(node.attribute).name)


def _remove_attribute(node, name):
    for attribute in list(node.attribute):
        if attribute.name == name:
            node.attribute.remove(attribute)


def _change_opset(model, node, rng):
    opset = rng.choice(model.opset_import)
    opset.version = rng.randint(1, NEWEST_OPSETS.get(opset.domain, 1))


MUTATIONS = [
    _replace_input,
    _replace_input,
    _change_rank,
    _change_arity,
    _set_attribute,
    _set_attribute,
    _drop_attribute,
    _change_opset,
]
