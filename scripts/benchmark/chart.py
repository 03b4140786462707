"""Median times as horizontal bars, on one linear scale."""

from html import escape

from timing import Row

WIDTH, LABELS, LINE = 720, 150, 22


def draw(rows: list[Row]) -> str:
    shown = [(row, {n: t for n, t in row.times.items() if n != "firejail"}) for row in rows]
    longest = max(times.p50 for _, contenders in shown for times in contenders.values())
    parts, y = [], 0
    for row, contenders in shown:
        y += LINE + 8
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(row.work)}</text>')
        for name, times in contenders.items():
            y += LINE
            length = times.p50 / longest * (WIDTH - LABELS - 80)
            colour = "#0b6bcb" if name == "pyjail" else "#a9b1ba"
            parts += [
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LABELS}" y="{y - 13}" width="{length:.0f}" height="16"',
                f'  fill="{colour}"/>',
                f'<text x="{LABELS + length + 6:.0f}" y="{y}">{times.p50 * 1e3:.1f} ms</text>',
            ]
    size = f'width="{WIDTH}" height="{y + LINE}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
