"""Draws the README's picture. Usage: muster demo | python3 docs/draw_demo.py > docs/demo.svg"""

import re
import sys
from html import escape

LINE_HEIGHT = 18
MARGIN = 20
WIDTH = 690

output = sys.stdin.read()
# The picture ends with the verdict, since the timeline after it has today's date.
lines = output[output.index("1. ") : output.index("\nJob:")].splitlines()
height = len(lines) * LINE_HEIGHT + 2 * MARGIN

print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}">')
print('<rect width="100%" height="100%" rx="8" fill="#161b22"/>')
print('<g font-family="ui-monospace, Menlo, Consolas, monospace" font-size="13" fill="#d0d7de">')
for number, line in enumerate(lines, start=1):
    style = ' fill="#79c0ff" font-weight="bold"' if re.match(r"\d\. |\$ ", line) else ""
    text = escape(line).replace(" ", "\N{NO-BREAK SPACE}")
    if line:
        print(f'<text x="{MARGIN}" y="{MARGIN + number * LINE_HEIGHT - 5}"{style}>{text}</text>')
print("</g></svg>")
