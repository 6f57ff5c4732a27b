"""The built-in suite: single-operator ONNX cases, with answers worked out in plain NumPy or Python.

A `Form` is one use of one operator, with its answer. Each module here that has a function `forms()` is a
*family* of them, and is found without being listed:

    from opkiln.conformance.suite.forms import Form, label, sample, stored

    def forms() -> Iterator[Form]:
        x = sample([2, 3])
        yield Form("Softmax", label("axis", -1), [x], softmax(x), {"axis": -1}, opset=13)
        yield Form("Gather", "beyond_the_end", [x, stored([2])], x[:1], must_fail=True)

These become the cases `Softmax.axis_m1` and `Gather.beyond_the_end`. An expected value has exactly the type
and shape of the output, and never comes from opkiln or `onnx.reference`. For what a `Form` cannot state,
such as several calls of one model, a family may yield a `Case`.
"""

import importlib
import pkgutil

import numpy as np

from opkiln.conformance.cases import Case


def cases() -> list[Case]:
    found = []
    for module_info in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{module_info.name}")
        if not hasattr(module, "forms"):  # a module of helpers
            continue
        with np.errstate(all="ignore"):  # NaN and infinities are among the answers
            found += [form if isinstance(form, Case) else form.case() for form in module.forms()]
    return found
