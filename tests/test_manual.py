"""The manual's code prints what its pages show, and its links lead somewhere.

To write a page's output blocks from its code, run `python tests/test_manual.py docs/PAGE.md`.
"""

import contextlib
import io
import re
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

BLOCK = re.compile(
    r"(?P<block>^```python\n(?P<code>.*?)^```\n)(?:\s*^```text\n(?P<shown>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
NUMBER = r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?"
# These depend on the optimiser's path or on rounding error, and so on the machine.
INCIDENTAL = re.compile(
    r"[\d,]+ steps?\b|\d+(?=(?: of \d+)? starts)|(?<=error of about )[\d.]+e-(?:0[7-9]|[1-9]\d)"
)


def outputs(text):
    """Run a page's Python blocks in one namespace, and yield each with what it printed."""
    names = {}
    for block in BLOCK.finditer(text):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(block["code"], names)
        yield block, printed.getvalue()


def tokens(text):
    """Numbers, words and signs, without incidental figures or the widths of a table's columns."""
    text = re.sub(r"--+", "--", INCIDENTAL.sub("incidental", " ".join(text.split())))
    return re.findall(rf"{NUMBER}|\w+|\S", text)


def same_token(shown, printed):
    """Words and whole numbers must be equal. Other numbers may be one off in the last digit.

    The last digit is that of the longer number, since tables drop trailing zeros. The difference
    may never pass 1%, which guards short numbers, and may always be 1e-6, which frees long ones.
    """
    if not all(re.fullmatch(NUMBER, word) for word in (shown, printed)):
        return shown == printed
    if all(word.lstrip("-").isdigit() for word in (shown, printed)):
        return int(shown) == int(printed)
    a, b = Decimal(shown), Decimal(printed)
    digit = Decimal(10) ** min(a.as_tuple().exponent, b.as_tuple().exponent)
    return abs(a - b) <= max(min(digit, abs(a) / 100), abs(a) / 10**6)


def agrees(shown, printed):
    shown, printed = tokens(shown), tokens(printed)
    return len(shown) == len(printed) and all(map(same_token, shown, printed))


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        ("rate 1.234", "rate   1.235", True),
        ("rate 1.234", "rate 1.236", False),
        ("rate 0.85", "rate 0.850001", True),
        ("rate 0.85", "rate 0.854321", False),
        ("rate 0.06", "rate 0.07", False),
        ("rate 0.4444444444444444", "rate 0.4444444444444471", True),
        ("Log-likelihood -1469.8923", "Log-likelihood -1469.8823", False),
        ("rate 1.234", "rate -1.234", False),
        ("rate 1.234", "rate nan", False),
        ("p 1.503e-08", "p 1.504e-08", True),
        ("p 1.5e-08", "p 1.5e-07", False),
        ("2 free parameters", "3 free parameters", False),
        ("regular (1 step)", "regular (12 steps)", True),
        ("regular (11 steps)", "boundary (11 steps)", False),
        ("24 of 24 starts agreed", "23 of 24 starts agreed", True),
        ("24 of 24 starts agreed", "only 1 of 24 starts ended this high", False),
        ("an error of\n  about 6.5e-11", "an error\n  of about 1.2e-10", True),
        ("an error of about 6.5e-11", "an error of about 6.5e-05", False),
        ("---  ---", "-----  ----", True),
        ("regular", "regular\nQuadrature: inexact", False),
        ("", "regular", False),
    ],
)
def test_comparison_of_outputs(shown, printed, expected):
    assert agrees(shown, printed) == expected


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_page(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    for block, printed in outputs(text):
        line = text.count("\n", 0, block.start()) + 1
        assert agrees(block["shown"] or "", printed), (
            f"{page.name}:{line} shows\n{block['shown'] or 'nothing'}\nbut prints\n{printed}"
        )


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def test_links():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
    assert all(f"(docs/{page.name})" in prose(PAGES[0]) for page in PAGES[1:])


def fill(page):
    """Rewrite the output blocks of a page with what its code prints."""
    text = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        found = list(outputs(text))
    for block, printed in reversed(found):
        printed = "\n".join(line.rstrip() for line in printed.rstrip().splitlines())
        shown = f"\n```text\n{printed}\n```\n" if printed else ""
        text = text[: block.end("block")] + shown + text[block.end() :]
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        fill(Path(name))
