"""Median times as horizontal bars, on one linear scale."""

from html import escape

from table import PYJAIL, Result

WIDTH, LABELS, LINE = 720, 150, 22


def draw(results: list[Result]) -> str:
    longest = max(result.median(name) for result in results for name in result.seconds)
    parts, y = [], 0
    for result in results:
        y += LINE + 8
        title = escape(result.row.work.replace("`", ""))
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{title}</text>')
        for name in result.seconds:
            median = result.median(name)
            y += LINE
            length = median / longest * (WIDTH - LABELS - 80)
            colour = "#0b6bcb" if name == PYJAIL else "#a9b1ba"
            parts += [
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LABELS}" y="{y - 13}" width="{length:.0f}" height="16"',
                f'  fill="{colour}"/>',
                f'<text x="{LABELS + length + 6:.0f}" y="{y}">{median * 1e3:.1f} ms</text>',
            ]
    size = f'width="{WIDTH}" height="{y + LINE}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
