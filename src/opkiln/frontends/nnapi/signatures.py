"""Signatures: which operands an operation takes. `registry.py` describes the notation."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opkiln.errors import ModelError
from opkiln.frontends.nnapi.operands import BOOL, DTYPES, INT, SCALED
from opkiln.frontends.nnapi.syntax import NnapiOperand

Types = tuple[str, ...]

_KINDS: dict[str, Types] = {
    "int": ("INT32",),
    "bool": ("BOOL",),
    "ints": INT,
    "bools": BOOL,
    "subgraph": ("SUBGRAPH",),
    "any": tuple(name for name in DTYPES if name != "SUBGRAPH"),
}
_PARAMETER = re.compile(r"(\*?)(\w+):(\w+)(?:\[(\d+)(?:-(\d+))?\])?(\??)")


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str
    ranks: range | None
    is_optional: bool
    repeats: bool


@dataclass(frozen=True)
class OperandSlot:
    """An operand in its place in one operation."""

    side: str
    position: int
    parameter: Parameter
    operand: NnapiOperand

    def __str__(self) -> str:
        return f"{self.side} {self.position} ({self.parameter.name}, {self.operand})"

    def check_rank(self, rank: int) -> None:
        ranks = self.parameter.ranks
        if ranks is not None and rank not in ranks:
            expected = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ranks[0]
            raise ModelError(f"{self} has rank {rank}; expected {expected}")


class ParameterList:
    """The inputs or the outputs of one form."""

    def __init__(self, side: str, text: str) -> None:
        self.side = side
        self.parameters: list[Parameter] = []
        self.counts: list[int] = []
        for group in text.split("|"):
            self.parameters += map(_parse, group.split())
            self.counts.append(len(self.parameters))
        self.is_variadic = any(parameter.repeats for parameter in self.parameters)

    def takes(self, count: int) -> bool:
        return count >= self.fewest if self.is_variadic else count in self.counts

    @property
    def fewest(self) -> int:
        shortest = self.parameters[: self.counts[0]]
        return len([each for each in shortest if not (each.repeats and each.is_optional)])

    def bind(self, operands: Sequence[NnapiOperand]) -> list[OperandSlot]:
        copies = len(operands) - len(self.parameters) + 1
        parameters = []
        for parameter in self.parameters:
            if parameter.repeats:
                parameters += [replace(parameter, is_optional=False)] * copies
            else:
                parameters.append(parameter)
        pairs = zip(parameters, operands, strict=False)
        return [OperandSlot(self.side, position, *pair) for position, pair in enumerate(pairs)]


class OperationSignature:
    def __init__(self, forms: Sequence[str], families: Mapping[str, Types]) -> None:
        self._families = families
        self._forms: list[tuple[ParameterList, ParameterList]] = []
        for form in forms:
            inputs, outputs = form.split("->")
            self._forms.append((ParameterList("input", inputs), ParameterList("output", outputs)))

    def bind(self, inputs: Sequence[NnapiOperand], outputs: Sequence[NnapiOperand]) -> list[OperandSlot]:
        """The operands in the form that fits them. If none does, the nearest one's complaint is raised."""
        forms = self._forms
        for side, operands in enumerate((inputs, outputs)):
            lists = [form[side] for form in forms]
            forms = [form for form in forms if form[side].takes(len(operands))]
            if not forms:
                raise ModelError(f"has {len(operands)} {lists[0].side}s; expected {_spell_counts(lists)}")
        candidates = [
            input_list.bind(inputs) + output_list.bind(outputs) for input_list, output_list in forms
        ]
        slots = min(candidates, key=lambda candidate: len(self._type_complaints(candidate)))
        if complaints := self._type_complaints(slots):
            raise ModelError(complaints[0])
        for slot in slots:
            if not slot.operand.is_omitted:
                _check_declaration(slot, _first_tensor(slots))
            elif not slot.parameter.is_optional:
                raise ModelError(f"{slot} is omitted, but is not optional")
        return slots

    def _type_complaints(self, slots: Sequence[OperandSlot]) -> list[str]:
        complaints = []
        lead = _first_tensor(slots)
        first_of_kind: dict[str, OperandSlot] = {}
        for slot in slots:
            kind, found = slot.parameter.kind, slot.operand.type
            if slot.operand.is_omitted:
                continue
            to_match = lead if kind == "same" else first_of_kind.get(kind)
            allowed: Types
            if to_match:
                allowed = (to_match.operand.type,)
            elif kind == "float":
                allowed = ("FLOAT16",) if lead.operand.type == "TENSOR_FLOAT16" else ("FLOAT32",)
            else:
                allowed = self._families.get(kind) or _KINDS[kind]
            if found not in allowed:
                reason = f", as {to_match} is" if to_match else ""
                complaints.append(f"{slot} is a {found}; expected {_either(allowed)}{reason}")
            elif kind in self._families and len(kind) == 1:
                first_of_kind.setdefault(kind, slot)
        return complaints


def _first_tensor(slots: Sequence[OperandSlot]) -> OperandSlot:
    return next((slot for slot in slots if slot.operand.type.startswith("TENSOR_")), slots[0])


def _check_declaration(slot: OperandSlot, lead: OperandSlot) -> None:
    operand = slot.operand
    if operand.shape is not None:
        slot.check_rank(len(operand.shape))
    if slot.parameter.kind == "same" and operand.type in SCALED and operand.encoding != lead.operand.encoding:
        raise ModelError(
            f"{slot} has scale {operand.scale:g} and zero point {operand.zero_point}; "
            f"expected {lead.operand.scale:g} and {lead.operand.zero_point}, as {lead} has"
        )


def _parse(word: str) -> Parameter:
    match = _PARAMETER.fullmatch(word)
    assert match, f"{word!r} is not a parameter"
    star, name, kind, lowest, highest, question = match.groups()
    ranks = range(int(lowest), int(highest or lowest) + 1) if lowest else None
    return Parameter(name, kind, ranks, bool(question), bool(star))


def _spell_counts(lists: Sequence[ParameterList]) -> str:
    if lists[0].is_variadic:
        return f"at least {lists[0].fewest}"
    return _either(sorted({count for each in lists for count in each.counts}))


def _either(choices: Sequence[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
