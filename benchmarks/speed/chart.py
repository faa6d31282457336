"""The performance page's chart: each row's speed over the fastest peer's, as SVG."""

import html
import math

_LEFT, _SPAN, _TOP, _ROW = 170, 480, 44, 26


def draw(ratios: dict[str, float]) -> str:
    most = math.ceil(max(ratios.values()))
    width, bottom = _LEFT + _SPAN + 60, _TOP + _ROW * len(ratios)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-size="15">Training speed on one core, as a multiple of the '
        "fastest of DyNet, PyTorch and JAX</text>",
    ]
    for row, (name, ratio) in enumerate(ratios.items()):
        y, length = _TOP + _ROW * row, _SPAN * ratio / most
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{html.escape(name)}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{length:.1f}" height="19" fill="#2b6cb0"/>',
            f'<text x="{_LEFT + length + 6:.1f}" y="{y + 14}">{ratio:.1f}</text>',
        ]
    x = _LEFT + _SPAN / most
    parts += [
        f'<path d="M{x:.1f} {_TOP - 5}V{bottom}" stroke="#dd6b20" stroke-width="2"/>',
        f'<text x="{x:.1f}" y="{bottom + 16}" text-anchor="middle">the fastest peer</text>',
        "</svg>\n",
    ]
    return "\n".join(parts)
