"""A flame graph for each rank."""

from collections import Counter
from collections.abc import Iterator
from html import escape

from distdebug.diagnose import describe
from distdebug.errors import UsageError
from distdebug.recording.events import Frame, Stack
from distdebug.text.words import columns, paragraphs, shorten
from distdebug.views.display import View

_WIDTH, _ROW = 900, 18
_DEEPEST = 40
_MOST_OPEN = 4
# Several of these stand between any module and the next, and would push the user's frames out of the picture.
_PLUMBING = {"_wrapped_call_impl", "_call_impl", "inner", "wrapper", "decorate_context"}
_NOTHING = "No rank was running Python code."


class Profile(View):
    """The ranks' flame graphs. Callers are above what they call, and the user's own frames are coloured."""

    def __init__(self, counts: dict[int, Counter[Stack]]) -> None:
        self._counts: dict[int, Counter[Stack]] = {rank: Counter() for rank in counts}
        for rank, stacks in counts.items():
            for stack, count in stacks.items():
                kept = tuple(frame for frame in stack if frame.user or frame.function.split(".")[-1] not in _PLUMBING)
                self._counts[rank][kept] += count

    def svg(self, rank: int) -> str:
        """Return one rank's flame graph as the text of an SVG file."""
        if rank not in self._counts:
            raise UsageError(f"Rank {rank!r} is not in this profile.")
        counts = self._counts[rank]
        boxes = list(_boxes(counts, 0, 0.0, _WIDTH / max(counts.total(), 1)))
        height = _ROW * min(max([1, *map(len, counts)]), _DEEPEST)
        style = "font:11px sans-serif;max-width:100%;height:auto"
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
        return paragraphs(*parts) or _NOTHING

    def _html(self) -> str:
        graphs = (
            f"<details{' open' * (index < _MOST_OPEN)}><summary><b>rank {rank}</b>, {counts.total()} samples</summary>"
            f"{self.svg(rank)}</details>"
            for index, (rank, counts) in enumerate(self._counts.items())
        )
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(graphs) or _NOTHING}</div>'


def _boxes(counts: Counter[Stack], depth: int, x: float, scale: float) -> Iterator[str]:
    children: dict[Frame, Counter[Stack]] = {}
    for stack, count in counts.items():
        if depth < min(len(stack), _DEEPEST):
            children.setdefault(stack[depth], Counter())[stack] = count
    for frame, inside in sorted(children.items(), key=lambda child: (child[0].file, child[0].line)):
        width, y = inside.total() * scale, depth * _ROW
        label = f"{frame.place} {frame.code}" if frame.user else frame.function
        room = int((width - 4) / 6.5)
        label = shorten(label, room) if room > 3 else ""
        yield (
            f"<g><title>{escape(f'{frame.function} at {frame.place}: {100 * width / _WIDTH:.0f}%')}</title>"
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_ROW}" stroke="#fff" '
            f'fill="{"#f3c56b" if frame.user else "#d9dee3"}"/>'
            f'<text x="{x + 3:.1f}" y="{y + 13}" fill="#111">{escape(label)}</text></g>'
        )
        yield from _boxes(inside, depth + 1, x, scale)
        x += width
