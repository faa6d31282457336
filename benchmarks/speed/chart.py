"""Draw the chart of docs/performance.md from that page's tables, so that the two cannot differ."""

import html
import re
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs/performance.md"
# The section's name, the panel's title, and the columns that begin with a ratio.
PANELS = [
    ("race", "Training", ["x fastest peer"]),
    ("decoders", "Generating with SmolLM2", ["1 stream", "32 streams", "A prompt of 512"]),
    ("encoders", "Encoding", ["Ratio"]),
]
_PANEL, _LABEL, _SPAN, _TOP, _ROW = 320, 165, 115, 66, 22


def read_ratios(page: str, section: str, columns: list[str]) -> dict[str, float]:
    table = page.partition(f"<!-- {section} -->\n")[2].partition("\n\n")[0]
    titles, _, *rows = (re.split(r" *\| *", line)[1:-1] for line in table.splitlines())
    ratios = {}
    for row in rows:
        for column in columns:
            name = row[0] if len(columns) == 1 else f"{row[0]}, {column.lower()}"
            ratios[name] = float(row[titles.index(column)].split()[0].strip("*"))
    return ratios


def draw_panel(left: int, title: str, ratios: dict[str, float]) -> list[str]:
    start, unit = left + _LABEL, _SPAN / max(ratios.values())
    parts = [
        f'<text x="{start}" y="{_TOP - 14}" text-anchor="middle" font-weight="bold">{title}</text>'
    ]
    for row, (name, ratio) in enumerate(ratios.items()):
        y = _TOP + _ROW * row
        parts += [
            f'<text x="{start - 6}" y="{y + 12}" text-anchor="end">{html.escape(name)}</text>',
            f'<rect x="{start}" y="{y}" width="{unit * ratio:.1f}" height="16" fill="#2b6cb0"/>',
            f'<text x="{start + unit * max(ratio, 1) + 5:.1f}" y="{y + 12}">{ratio:.1f}</text>',
        ]
    line = f"M{start + unit:.1f} {_TOP - 4}v{_ROW * len(ratios) + 2}"
    return [*parts, f'<path d="{line}" stroke="#dd6b20" stroke-width="2"/>']


def redraw() -> None:
    page = PAGE.read_text(encoding="utf-8")
    panels = {title: read_ratios(page, name, columns) for name, title, columns in PANELS}
    height = _TOP + _ROW * max(map(len, panels.values())) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_PANEL * len(panels)}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-size="14">Speed on one core, as a multiple of the fastest '
        "peer's, which is the orange line</text>",
    ]
    for number, panel in enumerate(panels.items()):
        parts += draw_panel(_PANEL * number, *panel)
    PAGE.with_suffix(".svg").write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")


if __name__ == "__main__":
    redraw()
