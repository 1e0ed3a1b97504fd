"""The throughput chart, as an SVG file that reads well on light and dark pages."""

from html import escape

from benchmarks.turns import Figures

_OURS, _PEERS = "#2f7ed8", "#9aa3ad"
_INK = "#7a838c"
_WIDTH, _LEFT, _TOP, _BAR, _LONGEST = 640, 140, 32, 16, 380


def draw_chart(results: dict[tuple[str, int], dict[str, Figures]]) -> str:
    """`results` has each server's figures by precision and number of clients."""
    fastest = max(figures["rate"] for cell in results.values() for figures in cell.values())
    parts, y = [_text(0, 16, "Output tokens a second", 'font-weight="bold"')], _TOP
    for (precision, clients), cell in results.items():
        parts.append(_text(0, y + 12, f"{precision}, {clients} client{'s' * (clients > 1)}"))
        for name, figures in cell.items():
            length = _LONGEST * figures["rate"] / fastest
            parts += [
                _bar(_LEFT, y, length, name),
                _text(_LEFT + length + 6, y + 12, f"{figures['rate']:.0f} {escape(name)}"),
            ]
            y += _BAR
        y += _BAR
    size = f'width="{_WIDTH}" height="{y}" viewBox="0 0 {_WIDTH} {y}"'
    font = f'font-family="sans-serif" font-size="13" fill="{_INK}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"]
    )


def _bar(x: float, y: float, length: float, name: str) -> str:
    size = f'width="{length:.1f}" height="{_BAR - 2}"'
    colour = _OURS if name == "tokenmill" else _PEERS
    return f'<rect x="{x}" y="{y}" {size} rx="2" fill="{colour}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{text}</text>'
