"""A flame graph for each rank."""

from collections import Counter
from collections.abc import Iterator
from html import escape

from distdebug.diagnose import describe
from distdebug.diagnose.findings import paragraphs
from distdebug.recording.events import Frame, Stack
from distdebug.views.display import View
from distdebug.words import columns

_WIDTH, _ROW = 900, 18
_DEEPEST = 30


class Profile(View):
    """Callers are above what they call, and the user's own frames are coloured."""

    def __init__(self, counts: dict[int, Counter[Stack]]) -> None:
        self._counts = counts

    def svg(self, rank: int) -> str:
        """One rank's flame graph, as a file's text."""
        counts = self._counts[rank]
        boxes = list(_boxes(counts, 0, 0.0, _WIDTH / max(counts.total(), 1)))
        height = _ROW * min(max(map(len, counts), default=1), _DEEPEST)
        style = "font:11px sans-serif;background:#fff;max-width:100%"
        size = f'width="{_WIDTH}" viewBox="0 0 {_WIDTH} {height}"'
        return f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="{style}">{"".join(boxes)}</svg>'

    def _text(self) -> str:
        parts = []
        for rank, counts in self._counts.items():
            lines: Counter[Frame | None] = Counter()
            for stack, count in counts.items():
                lines[describe.innermost(stack)] += count
            rows = [
                [f"{100 * count / counts.total():3.0f}%", *((frame.place, frame.code) if frame else ("idle", ""))]
                for frame, count in lines.most_common(5)
            ]
            parts.append(f"rank {rank}, {counts.total()} samples\n{columns(rows)}")
        return paragraphs(*parts)

    def _html(self) -> str:
        return "".join(f"<p><b>rank {rank}</b></p>{self.svg(rank)}" for rank in self._counts)


def _boxes(counts: Counter[Stack], depth: int, x: float, scale: float) -> Iterator[str]:
    children: dict[Frame, Counter[Stack]] = {}
    for stack, count in counts.items():
        if depth < min(len(stack), _DEEPEST):
            children.setdefault(stack[depth], Counter())[stack] = count
    for frame, inside in sorted(children.items(), key=lambda child: (child[0].file, child[0].line)):
        width, y = inside.total() * scale, depth * _ROW
        label = f"{frame.place} {frame.code}" if frame.user else frame.function
        yield (
            f"<g><title>{escape(f'{frame.function} at {frame.place}: {100 * width / _WIDTH:.0f}%')}</title>"
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_ROW}" stroke="#fff" '
            f'fill="{"#f3c56b" if frame.user else "#d9dee3"}"/>'
            f'<text x="{x + 3:.1f}" y="{y + 13}" fill="#111">{escape(label[: int(width / 6.5)])}</text></g>'
        )
        yield from _boxes(inside, depth + 1, x, scale)
        x += width
