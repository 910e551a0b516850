"""Places a tree's boxes on a page: the root on the left, and each leaf on a line of its own."""

from dataclasses import dataclass, field

CHARACTER = 0.65  # the most that a monospaced character takes, in units of the font's size
LINE = 1.25
PADDING = 0.9
GAP = 0.5
EDGE = 5.5  # the room between two levels


@dataclass(eq=False)
class Box:
    lines: list[str]
    children: list["Box"] = field(default_factory=list)  # from top to bottom
    attention: float | None = None
    on_path: bool = False
    colour: str | tuple[float, ...] = "white"
    x: float = 0.0  # of the left side
    y: float = 0.0  # of the middle, downwards

    @property
    def width(self) -> float:
        return CHARACTER * max(map(len, self.lines)) + PADDING

    @property
    def height(self) -> float:
        return LINE * len(self.lines) + PADDING / 2


def levels(root: Box) -> list[list[Box]]:
    result = [[root]]
    while below := [child for box in result[-1] for child in box.children]:
        result.append(below)
    return result


def place(root: Box, top: float) -> tuple[float, float]:
    """Gives each subtree a band of its own, so no boxes overlap. Returns the width and height."""
    columns = levels(root)
    bands: dict[Box, float] = {}
    for box in (box for level in reversed(columns) for box in level):
        bands[box] = max(box.height + GAP, sum(bands[child] for child in box.children))
    x, root.y = 0.0, top + bands[root] / 2
    for level in columns:
        for box in level:
            box.x = x
            y = box.y - sum(bands[child] for child in box.children) / 2
            for child in box.children:
                child.y = y + bands[child] / 2
                y += bands[child]
        x += max(box.width for box in level) + EDGE
    return x - EDGE, bands[root]
