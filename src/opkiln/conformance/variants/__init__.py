"""Makes more cases out of one: the same operator in another type, layout or setting.

A variant's expected values come from its case, never from running a model.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from hashlib import sha256
from itertools import islice

import numpy as np

from opkiln.conformance.cases import Case
from opkiln.conformance.variants import quantized, retyped, structure
from opkiln.conformance.variants.draft import Draft

VARIANTS: dict[str, Callable[[Draft], Draft | None]] = {
    "float16": retyped.float16,
    "relaxed": retyped.relaxed,
    "quant8": partial(quantized.quant8, dtype=np.uint8),
    "quant8_signed": partial(quantized.quant8, dtype=np.int8),
    "int32": retyped.int32,
    "channels_last": structure.channels_last,
    "all_tensors_as_inputs": structure.all_tensors_as_inputs,
    "weights_as_constants": structure.weights_as_constants,
    "all_inputs_as_internal": structure.all_inputs_as_internal,
    "dynamic_shapes": structure.dynamic_shapes,
}
"""Each changes the draft that it is given, or returns None if the expected values might no longer hold."""


def expand(cases: Iterable[Case], per_case: int | None = 3) -> list[Case]:
    """The cases, followed by up to `per_case` variants of each, named `<case>/<variant>`. None means all."""
    originals = list(cases)
    return originals + [variant for case in originals for variant in islice(variants_of(case), per_case)]


def variants_of(case: Case) -> Iterator[Case]:
    """Every variant that applies, shuffled by the case's name, so that the first few differ between cases."""
    draft = Draft.of(case)
    if draft is None:
        return
    for kind in sorted(VARIANTS, key=lambda kind: sha256(f"{case.name}/{kind}".encode()).digest()):
        if variant := VARIANTS[kind](draft.copy()):
            yield variant.to_case(f"{case.name}/{kind}")
