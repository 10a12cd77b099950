"""One HTML file, with no script and nothing to fetch."""

import html

from distdebug.export import listings, rerun
from distdebug.export.contents import Contents
from distdebug.export.replacing import UNSEALED
from distdebug.text.controls import visible

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere }
summary { font-weight: 600; cursor: pointer; margin-top: 1rem }
pre { font-size: 13px; background: #8881; padding: .8rem; border-radius: 4px; overflow-x: auto }
.prose { white-space: pre-wrap; border-left: 4px solid #d55e00 }
img { max-width: 100% }
"""


def render(contents: Contents) -> bytes:
    near, call = listings.near_findings(contents), rerun.start(contents)
    removed = [*contents.removed, *listings.scrubbed(contents, [call])]
    title = _shown(contents.title)
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="{UNSEALED}">',
        f"<title>{title}</title>",
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
        f'<h1>{title}</h1><pre class="prose">{_shown(str(contents.report))}</pre>',
        f'<img alt="The timeline of the ranks" src="data:image/png;base64,{contents.picture()}">',
        _section("How it was started", call, " open") if call else "",
        *(_section(heading, text, " open") for heading, text in contents.evidence().items()),
        *(_section(name, text, " open" * (name in near)) for name, text in listings.whole(contents).items()),
        _section("Versions and hardware", contents.environment()),
        _section("Removed", "\n".join(removed) or "Nothing.", " open"),
    ]
    return "\n".join([*parts, "</html>\n"]).encode(errors="replace")


def _section(heading: str, text: str, state: str = "") -> str:
    return f"<details{state}><summary>{_shown(heading)}</summary><pre>{_shown(text)}</pre></details>"


def _shown(text: str) -> str:
    return html.escape(visible(text))
