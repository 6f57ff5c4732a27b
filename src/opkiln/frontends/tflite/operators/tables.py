"""Hash tables, such as a vocabulary. They are filled once from constants, so they need no state."""

from opkiln import ops
from opkiln.errors import ModelError, UnsupportedError
from opkiln.frontends.tflite.registry import operator
from opkiln.frontends.tflite.scope import OperationContext
from opkiln.frontends.tflite.state import name_of
from opkiln.frontends.tflite.syntax import TfliteOperation
from opkiln.graph import TensorType, Value, dtypes
from opkiln.host import lookups


def _table_key(operation: TfliteOperation) -> str:
    return f"table:{operation.options.get('table_id', 0)}"


def _entries(handle: Value, context: OperationContext) -> dict[object, object]:
    """What the first HASHTABLE_IMPORT puts in the table. Of equal keys, the first counts."""
    name = name_of(handle)
    for graph in context.scope.file.subgraphs:
        makers = [each for each in graph.operations_by_name.get("HASHTABLE", []) if _table_key(each) == name]
        handles = {index for each in makers for index in each.outputs}
        for each in graph.operations_by_name.get("HASHTABLE_IMPORT", []):
            if len(each.inputs) == 3 and each.inputs[0] in handles:
                keys, values = (graph.tensors[index].data for index in each.inputs[1:])
                if keys is None or values is None:
                    raise UnsupportedError("a hash table must be filled from constants")
                if keys.shape != values.shape:
                    raise ModelError(f"a hash table has {keys.size} keys, but {values.size} values")
                # Reversed, because a dict keeps the last value of a repeated key.
                return dict(zip(keys.ravel()[::-1].tolist(), values.ravel()[::-1].tolist(), strict=True))
    raise ModelError("nothing fills the hash table")


@operator("HASHTABLE")
def hashtable(*, context: OperationContext) -> Value:
    return ops.constant(_table_key(context.operation))


@operator("HASHTABLE_IMPORT")
def hashtable_import(handle: Value, keys: Value, values: Value) -> list[Value]:
    """The table's readers find its contents themselves."""
    return []


@operator("HASHTABLE_SIZE")
def hashtable_size(handle: Value, *, context: OperationContext) -> Value:
    return ops.constant([len(_entries(handle, context))], dtypes.int64)


@operator("HASHTABLE_FIND")
def hashtable_find(handle: Value, keys: Value, default: Value, *, context: OperationContext) -> list[Value]:
    types = [TensorType(default.dtype, keys.shape)]
    return ops.host(lookups.hashtable_find, keys, default, types=types, entries=_entries(handle, context))
