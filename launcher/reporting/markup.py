"""The report's building blocks. Text is escaped unless it is marked as `Html`."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

STYLE = """
:root{color-scheme:light dark;--page:#f5f6f8;--card:#fff;--ink:#1b2230;--soft:#5d6778;--rule:#e3e6eb}
@media(prefers-color-scheme:dark){:root{--page:#14171c;--card:#1d2128;--ink:#e6e9ee;--soft:#9ba5b4;--rule:#323843}}
*{box-sizing:border-box}
body{margin:0 auto;padding:24px;max-width:1440px;background:var(--page);color:var(--ink);
font:14px/1.45 system-ui,-apple-system,"Segoe UI",sans-serif}
h1{font-size:22px;margin:0;overflow-wrap:anywhere}h2{font-size:16px;margin:26px 0 10px}
p{margin:6px 0 12px;color:var(--soft);overflow-wrap:anywhere}
figure,pre,.tile,.table{background:var(--card);border:1px solid var(--rule);border-radius:8px;margin:0}
pre{padding:12px 14px;white-space:pre-wrap;overflow-wrap:anywhere;font-size:12px;margin-bottom:8px}
.notice{padding:8px 14px;border-radius:8px;background:#ee8a1d40;color:var(--ink)}
.tiles{display:flex;flex-wrap:wrap;gap:10px;margin:14px 0}
.tile{padding:8px 14px;flex:1 1 auto;color:var(--soft);font-size:12px;overflow-wrap:anywhere}
.tile b{display:block;font-size:19px;font-weight:600;color:var(--ink)}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(380px,100%),1fr));gap:12px;margin-top:12px}
figure{padding:12px 12px 6px;min-width:0}figcaption{font-weight:600;overflow-wrap:anywhere}
figure p{font-size:12px;margin:0 0 6px}
.legend{display:flex;flex-wrap:wrap;gap:0 14px;min-height:18px;font-size:12px;color:var(--soft);overflow-wrap:anywhere}
i{display:inline-block;width:10px;height:10px;border-radius:3px;margin-right:6px}
svg{display:block;width:100%}svg>g>rect{fill:none}svg text{font:13px system-ui,sans-serif;fill:var(--soft)}
.tick line{stroke:var(--rule)}.lines path{stroke-linejoin:round}.dots circle{stroke:var(--card)}
.skips{stroke-width:2}.restarts{stroke-width:1.5;stroke-dasharray:4 4}
.table{overflow-x:auto;margin-top:12px}table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums}
th,td{padding:6px 14px;text-align:left;vertical-align:top}td{border-top:1px solid var(--rule);white-space:pre-wrap}
th{font-size:12px;color:var(--soft);font-weight:600}td span{white-space:nowrap}
dl{columns:340px;column-gap:36px;margin:0;font-size:13px}dl div{display:flex;gap:12px;justify-content:space-between;
break-inside:avoid;padding:3px 0;border-bottom:1px solid var(--rule)}
dt{color:var(--soft);overflow-wrap:anywhere}dd{margin:0;text-align:right;overflow-wrap:anywhere}
.images{display:grid;grid-template-columns:repeat(2,minmax(0,1fr));gap:4px 8px;margin-top:6px}
.images div:only-child{grid-column:span 2}.texts{max-height:340px;overflow-y:auto}
img{display:block;width:100%;max-height:260px;object-fit:contain;object-position:left;image-rendering:pixelated}
.status{font-size:12px;font-weight:600;padding:2px 9px;border-radius:10px;background:#8883;vertical-align:middle}
.completed{background:#2a9d6238}.failed{background:#e02d2d40}.stopped,.paused,.refused{background:#ee8a1d40}
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MAX_TEXT = 20_000


class Html(str):
    """Markup that is safe as it is."""


def show(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) or (isinstance(value, float) and 1000 <= abs(value) < 1e12):
        return f"{round(value):,}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def join(*children: Any) -> Html:
    return Html("".join(child if isinstance(child, Html) else _escape(show(child)) for child in children))


def tag(name: str, *children: Any, kind: str = "") -> Html:
    attribute = f' class="{html.escape(kind)}"' if kind else ""
    return Html(f"<{name}{attribute}>{join(*children)}</{name}>")


def badge(status: str) -> Html:
    return tag("span", status, kind=f"status {status}")


def swatch(color: str, label: str) -> Html:
    return tag("span", Html(f'<i style="background:{html.escape(color)}"></i>'), label)


def legend(entries: Iterable[tuple[str, str]]) -> Html:
    return tag("div", *(swatch(color, label) for color, label in entries), kind="legend")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Html:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("tr", *(tag("th", name) for name in header)), *body), kind="table")


def pairs(values: dict[str, Any]) -> Html:
    return tag("dl", *(tag("div", tag("dt", key), tag("dd", value)) for key, value in values.items()))


def tiles(values: dict[str, Any]) -> Html:
    shown = (tag("div", name, tag("b", value), kind="tile") for name, value in values.items() if value is not None)
    return tag("div", *shown, kind="tiles")


def captioned(title: str, *children: Html) -> Html:
    return tag("figure", tag("figcaption", title), *children)


def section(title: str, *children: Any) -> Html:
    return tag("section", tag("h2", title), *children)


def page(title: str, body: Iterable[Html]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{tag('title', title)}<style>{STYLE}</style></head>\n<body>" + "\n".join(body) + "</body></html>\n"
    )


def _escape(text: str) -> str:
    if len(text) > _MAX_TEXT:
        # The end of a traceback matters as much as its start.
        text = f"{text[: _MAX_TEXT // 2]} … {text[-_MAX_TEXT // 2 :]}"
    return html.escape(text)
