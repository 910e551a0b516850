"""A window's taps in C, at the position `py`, `px`."""

from dataclasses import dataclass

from treeattn.model.export.c.code import loop
from treeattn.model.stages import Axis, Shape, Window


@dataclass(frozen=True)
class Taps:
    window: Window
    shape: Shape  # of the source

    @property
    def places(self) -> int:
        return self.shape.height * self.shape.width

    @property
    def count(self) -> int:
        return self.window[0].size * self.window[1].size

    @property
    def reads(self) -> int:
        """The taps of all positions that are no padding."""
        down, across = zip(self.window, self.shape, strict=False)
        return int((down[0].places(down[1]) >= 0).sum() * (across[0].places(across[1]) >= 0).sum())

    @property
    def padded(self) -> bool:
        return self.reads < self.count * self.window[0].positions * self.window[1].positions

    @property
    def along(self) -> Axis | None:
        """The window's one axis, if it slides along a signal."""
        down, across = self.window
        return across if self.shape.height == 1 and down.places(1).tolist() == [[0]] else None

    def each(self, body: list[str]) -> str:
        """In the body, `place` is the tap's place, or the count of places for padding."""
        (down, across), (height, width, _) = self.window, self.shape
        (y, y_inside), (x, x_inside) = _tap(down, "y", height), _tap(across, "x", width)
        place = f"(int)(y * {width} + x)"
        if self.padded:
            place = f"{y_inside} && {x_inside} ? {place} : {self.places}"
        inner = loop("kx", across.size, [x, f"const int place = {place};", *body])
        return loop("ky", down.size, [y, inner])


def ends(axis: Axis, name: str, length: int) -> tuple[str, str]:
    """Where a position's first tap lies, and where the padding after it starts."""
    position = f"(int32_t)p{name}"
    if axis.stride:
        return f"{position} * {axis.stride} - {axis.padding}", str(length)
    end = f"(({position} + 1) * {length} + {axis.positions - 1}) / {axis.positions}"
    return f"{position} * {length} / {axis.positions}", end


def _tap(axis: Axis, name: str, length: int) -> tuple[str, str]:
    """The statement that finds a tap on one axis, and the test that it is no padding."""
    first, end = ends(axis, name, length)
    statement = f"const int32_t {name} = {first} + (int32_t)k{name} * {axis.dilation};"
    return statement, f"{name} >= 0 && {name} < {end}"
