"""Finds the nodes at which two back ends part."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from opkiln.conformance.compare import difference
from opkiln.conformance.diff.gaps import Gap, Limits
from opkiln.conformance.diff.network import Network, NetworkNode, Submodel, Values
from opkiln.conformance.diff.side import RunFailed, Side
from opkiln.errors import InputError

DRIFT_MARGIN = 10
"""An error is put down to fusion once it is this many times the error with every tensor exposed."""
MOST_NODES_TRIED_SINGLY = 32


@dataclass(frozen=True)
class Fault:
    nodes: list[NetworkNode]
    reason: str
    submodel: Submodel
    expected: dict[str, Any]
    """The trusted back end's values of the outputs that show it."""


@dataclass
class Findings:
    trusted: str
    suspect: str
    outputs: dict[str, Gap] = field(default_factory=dict)
    """Of the untouched model."""
    tensors: dict[str, Gap] = field(default_factory=dict)
    """With every tensor exposed."""
    alone: dict[str, Gap] = field(default_factory=dict)
    """Of the tensors that part there, when their nodes get identical inputs."""
    fault: Fault | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def agree(self) -> bool:
        return not self.fault and not any(gap.over_limit for gap in self.outputs.values())


def compare(network: Network, feeds: Values, first: Side, second: Side, limits: Limits) -> Findings:
    """`first` is trusted, unless only `second` can run the model."""
    failures = []
    for trusted, suspect in ((first, second), (second, first)):
        try:
            expected = trusted.run(network.whole(feeds))
        except RunFailed as failure:
            failures.append(f"{trusted.name} {failure}")
        else:
            return _Search(network, feeds, trusted, suspect, limits).run(expected)
    raise InputError(f"neither back end runs the model: {'; '.join(failures)}")


class _Search:
    def __init__(self, network: Network, feeds: Values, trusted: Side, suspect: Side, limits: Limits) -> None:
        self.network, self.trusted, self.suspect, self.limits = network, trusted, suspect, limits
        self.whole = network.whole(feeds)
        self.values = dict(feeds)
        """What cuts are fed: the suspect's own tensors if it gives them, since those bring its fault out."""
        self.found = Findings(trusted.name, suspect.name)

    def run(self, expected: dict[str, Any]) -> Findings:
        found, nodes = self.found, self.network.nodes
        self._trace()
        try:
            actual = self.suspect.run(self.whole)
        except RunFailed as failure:
            whole = Fault(nodes, f"{self.suspect.name} {failure}", self.whole, expected)
            found.fault = _shrink(whole, self._failure)
            return found
        found.outputs = self._gaps(actual, expected)
        if culprit := self._first_faulty_node():
            before = nodes[: culprit.number]
            hidden = self._hidden_fault(before)
            found.fault = _shrink(hidden, self._hidden_fault) if hidden else self._isolate(culprit)
        if not found.fault and (names := self._beyond_drift(found.outputs)):
            found.fault = _shrink(self._wrong(nodes, self.whole, actual, expected, names), self._hidden_fault)
        return found

    def _trace(self) -> None:
        network = self.network
        submodel = network.cut(network.nodes, network.results(network.nodes), self.values)
        traces = []
        for side in (self.trusted, self.suspect):
            try:
                traces.append(side.run(submodel))
            except RunFailed as failure:
                self.found.notes.append(f"With every tensor exposed, {side.name} {failure}")
        if traces:
            self.values |= traces[-1]
        if len(traces) == 2:
            self.found.tensors = self._gaps(traces[1], traces[0])

    def _first_faulty_node(self) -> NetworkNode | None:
        """A node is cleared if the trusted back end gets the suspect's outputs from the suspect's inputs."""
        found = self.found
        for node in self.network.nodes:
            names = [
                name for name in node.outputs if name in found.tensors and found.tensors[name].over_limit
            ]
            if not names:
                continue
            try:
                alone = self.trusted.run(self.network.cut([node], names, self.values))
            except RunFailed as failure:
                found.notes.append(f"Given {node} alone, {self.trusted.name} {failure}")
                continue
            found.alone |= self._gaps(self.values, alone)
            if any(found.alone[name].over_limit for name in names):
                return node
        return None

    def _isolate(self, culprit: NetworkNode) -> Fault | None:
        """The node alone if that shows its fault, and otherwise with as few others as it takes."""
        network = self.network

        def test(nodes: list[NetworkNode], exposed: bool = False) -> Fault | None:
            if culprit not in nodes:
                return None
            outputs = network.results(nodes) if exposed else network.exits(nodes)
            return self._parting(
                nodes, outputs, lambda gaps: [x for x in culprit.outputs if x in gaps and gaps[x].over_limit]
            )

        if fault := test([culprit]):
            return fault
        if fault := test(network.nodes[: culprit.number + 1]):
            return _shrink(fault, test)
        fault = test(network.nodes, exposed=True)
        return fault and _shrink(fault, lambda nodes: test(nodes, exposed=True))

    def _hidden_fault(self, nodes: list[NetworkNode]) -> Fault | None:
        return self._parting(nodes, self.network.exits(nodes), self._beyond_drift)

    def _beyond_drift(self, gaps: dict[str, Gap]) -> list[str]:
        drift = self.found.tensors
        return [
            name
            for name, gap in gaps.items()
            if gap.over_limit and (name not in drift or gap.error > DRIFT_MARGIN * drift[name].error)
        ]

    def _parting(
        self, nodes: list[NetworkNode], outputs: list[str], choose: Callable[[dict[str, Gap]], list[str]]
    ) -> Fault | None:
        if outputs:
            submodel = self.network.cut(nodes, outputs, self.values)
            with suppress(RunFailed):  # then this cut shows nothing about a wrong value
                expected, actual = self.trusted.run(submodel), self.suspect.run(submodel)
                if names := choose(self._gaps(actual, expected)):
                    return self._wrong(nodes, submodel, actual, expected, names)
        return None

    def _failure(self, nodes: list[NetworkNode]) -> Fault | None:
        if outputs := self.network.exits(nodes):
            submodel = self.network.cut(nodes, outputs, self.values)
            try:
                self.suspect.run(submodel)
            except RunFailed as failure:
                with suppress(RunFailed):
                    return Fault(
                        nodes, f"{self.suspect.name} {failure}", submodel, self.trusted.run(submodel)
                    )
        return None

    def _wrong(
        self, nodes: list[NetworkNode], submodel: Submodel, actual: Values, expected: Values, names: list[str]
    ) -> Fault:
        name = names[0]
        words = difference(actual[name], expected[name], self.limits.tolerance(expected[name]))
        return Fault(nodes, f"{name!r} on {self.suspect.name}: {words}", submodel, {name: expected[name]})

    def _gaps(self, actual: Values, expected: Values) -> dict[str, Gap]:
        return {name: self.limits.gap(actual[name], value) for name, value in expected.items()}


def _shrink(fault: Fault, test: Callable[[list[NetworkNode]], Fault | None]) -> Fault:
    """Bisects for the last node, then for the first, then drops those between that play no part."""

    def shows(nodes: list[NetworkNode]) -> bool:
        nonlocal fault
        smaller = test(nodes)
        fault = smaller or fault
        return smaller is not None

    nodes = fault.nodes
    bisect_left(range(1, len(nodes)), True, key=lambda count: shows(nodes[:count]))
    nodes = fault.nodes
    bisect_left(range(1, len(nodes)), True, key=lambda count: shows(nodes[-count:]))
    if len(fault.nodes) <= MOST_NODES_TRIED_SINGLY:
        for dropped in reversed(fault.nodes[1:-1]):
            shows([node for node in fault.nodes if node != dropped])
    return fault
