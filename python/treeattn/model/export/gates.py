"""And-inverter graphs: a circuit of two-input AND gates and negated wires."""

from collections import deque
from collections.abc import Iterable, Sequence

# A wire is twice the index of what drives it, plus 1 if it is negated. The constant comes first,
# then the inputs, then the gates.
Wire = int
FALSE, TRUE = 0, 1


class Circuit:
    """Builds gates, folding constants and sharing equal ones."""

    def __init__(self, n_inputs: int) -> None:
        self.n_inputs = n_inputs
        self._gates: dict[tuple[Wire, Wire], Wire] = {}

    def input(self, index: int) -> Wire:
        return 2 * (index + 1)

    def and_(self, a: Wire, b: Wire) -> Wire:
        high, low = max(a, b), min(a, b)
        if low == FALSE or high == low ^ 1:
            return FALSE
        if low in (TRUE, high):
            return high
        return self._gates.setdefault((high, low), 2 * (1 + self.n_inputs + len(self._gates)))

    def or_(self, a: Wire, b: Wire) -> Wire:
        return self.and_(a ^ 1, b ^ 1) ^ 1

    def xor(self, a: Wire, b: Wire) -> Wire:
        return self.and_(self.or_(a, b), self.and_(a, b) ^ 1)

    def choose(self, test: Wire, if_false: Wire, if_true: Wire) -> Wire:
        if if_false == if_true:
            return if_true
        if if_true == TRUE:
            return self.or_(test, if_false)
        if if_false == TRUE:
            return self.or_(test ^ 1, if_true)
        return self.or_(self.and_(test, if_true), self.and_(test ^ 1, if_false))

    def add(self, terms: Iterable[tuple[int, Wire]]) -> list[Wire]:
        """The bits, lowest first, of a sum of wires that each count `2**place`."""
        waiting: dict[int, deque[Wire]] = {}
        for place, wire in terms:
            if wire != FALSE:
                waiting.setdefault(place, deque()).append(wire)
        total: list[Wire] = []
        while waiting:
            column = waiting.pop(len(total), deque([FALSE]))
            while len(column) > 1:
                a, b, c = column.popleft(), column.popleft(), column.popleft() if column else FALSE
                odd = self.xor(a, b)
                column.append(self.xor(odd, c))
                carry = self.or_(self.and_(a, b), self.and_(odd, c))
                waiting.setdefault(len(total) + 1, deque()).append(carry)
            total.append(column[0])
        return total

    def at_least(self, number: Sequence[Wire], bound: int) -> Wire:
        """Whether a number, given by its bits with the lowest first, reaches a constant."""
        if not 0 <= bound < 2 ** len(number):
            return TRUE if bound < 0 else FALSE
        result = TRUE
        for place, wire in enumerate(number):
            result = self.and_(wire, result) if bound >> place & 1 else self.or_(wire, result)
        return result

    def extract(self, outputs: Sequence[Wire]) -> tuple[list[tuple[Wire, Wire]], list[Wire]]:
        """The gates that `outputs` depend on, numbered afresh, and the outputs' new wires."""
        needed = {wire & ~1 for wire in outputs}
        for (high, low), wire in reversed(self._gates.items()):
            if wire in needed:
                needed.update((high & ~1, low & ~1))
        kept = [(pair, wire) for pair, wire in self._gates.items() if wire in needed]
        moved = {wire: 2 * index for index, (_, wire) in enumerate(kept, 1 + self.n_inputs)}

        def renumber(wire: Wire) -> Wire:
            return moved.get(wire & ~1, wire & ~1) | wire & 1

        gates = [(renumber(high), renumber(low)) for (high, low), _ in kept]
        return gates, [renumber(wire) for wire in outputs]
