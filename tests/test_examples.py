"""The manual prints what it shows, its links lead somewhere, and each example's answer is right.

To write a page's output blocks from its code, run `python tests/test_examples.py docs/PAGE.md`.
"""

import contextlib
import io
import re
import runpy
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

BLOCK = re.compile(
    r"(?P<block>^```python\n(?P<code>.*?)^```\n)(?:\s*^```text\n(?P<shown>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
NUMBER = r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?"
STEPS_OR_TIME = re.compile(r"[\d,.]+ (?:steps?|seconds?|ms|s)\b")


def outputs(text):
    """Run a page's Python blocks in one namespace, and yield each with what it printed."""
    names = {}
    for block in BLOCK.finditer(text):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(block["code"], names)
        yield block, printed.getvalue()


def tokens(text):
    """Numbers, words and signs, without step counts, timings or the widths of a table's columns."""
    text = re.sub(r"--+", "--", STEPS_OR_TIME.sub("effort", text))
    return re.findall(rf"{NUMBER}|\w+|\S", text)


def same_token(shown, printed):
    """Words and whole numbers must be equal. Other numbers may be one off in the last digit."""
    if not all(re.fullmatch(NUMBER, own) for own in (shown, printed)):
        return shown == printed
    whole = all(own.lstrip("-").isdigit() for own in (shown, printed))
    slack = 0 if whole else Decimal(10) ** Decimal(shown).as_tuple().exponent
    return abs(Decimal(shown) - Decimal(printed)) <= slack


def agrees(shown, printed):
    shown, printed = tokens(shown), tokens(printed)
    return len(shown) == len(printed) and all(map(same_token, shown, printed))


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        ("rate 1.234", "rate   1.235", True),
        ("rate 1.234", "rate 1.236", False),
        ("rate 1.23", "rate 1.23456", True),
        ("rate 1.234", "rate -1.234", False),
        ("rate 1.234", "rate nan", False),
        ("p 1.5e-08", "p 1.6e-08", True),
        ("p 1.5e-08", "p 1.5e-07", False),
        ("2 free parameters", "3 free parameters", False),
        ("regular (1 step)", "regular (12 steps)", True),
        ("regular (11 steps)", "boundary (11 steps)", False),
        ("took 2.7 s", "took 31.0 s", True),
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


# Each check takes the global variables of the example of its name, and what that printed.


def assert_near_truth(fit, truth):
    for name, value in truth.items():
        assert np.all(np.abs(fit.params[name] - np.asarray(value)) < 3.5 * fit.stderr[name]), name


def check_coin_posterior(own, printed):
    for n, line in zip((10, 30, 50), printed.splitlines()[2:], strict=True):
        heads = own["flips"][:n].sum()
        beta = stats.beta(2 + heads, 2 + n - heads)
        expected = [n, heads, heads / n, (heads + 1) / (n + 2), beta.mean(), *beta.interval(0.95)]
        assert_allclose(np.array(re.findall(r"[\d.]+", line)[:7], float), expected, atol=6e-4)


def check_coin_then_die(own, printed):
    coin, roll = np.asarray(own["rolls"]["coin"]), np.asarray(own["rolls"]["roll"])
    counts = np.array([np.bincount(roll[coin == side], minlength=7)[1:] for side in "TH"])
    assert_allclose(own["fit"].params["bias"], np.mean(coin == "H"), rtol=1e-5)
    assert_allclose(own["fit"].params["dice"], counts / counts.sum(1, keepdims=True), rtol=1e-5)
    assert re.findall(r"Status: (\w+)", printed) == ["regular", "regular", "unidentified"]
    assert_near_truth(own["partial"], {"bias": 0.4, "dice": [[1 / 6] * 6, [0.1] * 5 + [0.5]]})


def check_discriminant_analysis(own, printed):
    species = own["iris"].groupby("species")
    assert_allclose(own["fit"].params["mean"], species.mean(), rtol=1e-5)
    residuals = own["data"]["size"] - species.transform("mean")
    assert_allclose(own["fit"].params["cov"], residuals.cov(ddof=0), rtol=1e-4)
    assert "147 of 150" in printed


def check_hidden_markov(own, printed):
    """Against the best of 40 starts of hmmlearn 0.3.3's PoissonHMM."""
    assert_allclose(own["fit"].log_likelihood, -206.168380, atol=1e-5)
    assert_allclose(np.sort(own["fit"].params["rate"]), [2.478547, 5.765415], rtol=1e-4)


def check_inverse_probability(own, printed):
    """Against Bayes' rule, written out."""
    ill = 0.01 * 0.95 / (0.01 * 0.95 + 0.99 * 0.05)
    share = np.arange(11) / 10
    urn = stats.binom.pmf(3, 10, share) / stats.binom.pmf(3, 10, share).sum()
    assert_allclose(own["after_test"].probs, [1 - ill, ill])
    assert_allclose(own["after_draws"].probs, urn, atol=1e-12)
    assert f"probability {urn @ share:.4f}" in printed


def check_item_response(own, printed):
    """Against `ltm(LSAT ~ z1)` of the R package ltm, which stops a little short of the maximum."""
    fit = own["fit"]
    assert_allclose(fit.log_likelihood, -2466.653, atol=1e-3)
    assert_allclose(fit.params["slope"], [0.8254, 0.7229, 0.8905, 0.6886, 0.6575], atol=2e-3)
    assert_allclose(fit.params["difficulty"], [-3.360, -1.370, -0.280, -1.866, -3.124], atol=5e-3)


def check_loaded_die(own, printed):
    counts = np.bincount(own["rolls"])[1:]
    for fit in (own["fit"], own["ascent"]):
        assert_allclose(fit.params["face"], counts / 9, atol=2e-4)
    expected = stats.power_divergence(counts, lambda_="log-likelihood")
    assert_allclose([own["test"].statistic, own["test"].p_value], expected, rtol=1e-5)


def check_neural_network(own, printed):
    """On new inputs, the network explains most of the function that the data came from."""
    x = np.random.default_rng(1).normal(size=(2000, 12))
    truth = np.sin(x[:, 0]) + 0.5 * x[:, 1] * x[:, 2]
    error = truth - np.asarray(own["predict"](own["fit"].params["net"], x))
    assert own["fit"].converged and np.mean(error**2) < 0.3 * truth.var()


def check_occupancy(own, printed):
    fit, p = own["fit"], own["fit"].params
    assert_near_truth(fit, own["truth"])
    seen = own["visits"]["seen"].reshape(200, 4).sum(axis=1)
    prior = special.expit(p["base"] + p["forest"] * own["sites"]["cover"])
    present = prior * p["detect"] ** seen * (1 - p["detect"]) ** (4 - seen)
    likelihood = present + (1 - prior) * (seen == 0)
    assert_allclose(fit.log_likelihood, np.log(likelihood).sum())
    assert f"occupied: {np.sum(present / likelihood):.0f}\n" in printed


def check_old_faithful(own, printed):
    """Against the R package mclust 6.0.0."""
    p = own["fit"].params
    assert_allclose(own["fit"].log_likelihood, -1034.001750, atol=1e-5)
    found = np.array([p["share"], p["mean"], p["sd"]])[:, np.argsort(p["mean"])]
    expected = [[0.360886, 0.639114], [54.61486, 80.09107], [5.87122, 5.86773]]
    assert_allclose(found, expected, rtol=1e-4)


def check_random_slopes(own, printed):
    """Against `lmer(reaction ~ days + (days | subject), REML = FALSE)` of lme4 1.1-31."""
    p = own["fit"].params
    assert_allclose(own["fit"].log_likelihood, -875.969672, atol=1e-5)
    found = [*p["beta"], *np.sqrt(np.diag(p["cov"])), p["sigma"]]
    assert_allclose(found, [251.4051, 10.46729, 23.78057, 5.716835, 25.59182], rtol=1e-4)


def check_school_closure(own, printed):
    assert_near_truth(own["fit"], {"shape": 2, "scale": 2.5, "a": -4, "b": 0.6})
    p = own["fit"].params
    assert str(special.expit(p["a"] + p["b"] * np.array([2, 6, 12])).round(2)) in printed


def check_snowfall(own, printed):
    inches = own["winters"]["inches"]
    gamma, exponential, normal = (fit.params for fit in own["fits"].values())
    shape, _, scale = stats.gamma.fit(inches, floc=0)
    assert_allclose([gamma["shape"], gamma["scale"]], [shape, scale], rtol=1e-5)
    assert_allclose(exponential["rate"], 1 / inches.mean(), rtol=1e-5)
    assert_allclose([normal["mean"], normal["sd"]], stats.norm.fit(inches), rtol=1e-5)
    assert Path("snowfall.png").exists()


def check_spam_filter(own, printed):
    """Against add-one smoothing in closed form."""
    kinds = own["train"]["features"].groupby(own["train"]["kind"])
    sizes = kinds.size().to_numpy()
    assert_allclose(own["fit"].params["spam"], (sizes[1] + 1) / (sizes.sum() + 2), rtol=1e-5)
    assert_allclose(own["fit"].params["has"], (kinds.sum() + 1) / (sizes[:, None] + 2), rtol=1e-4)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, capsys, monkeypatch, tmp_path):
    check = globals().get(f"check_{path.stem}")
    assert check, f"add check_{path.stem}, which tests this example's answer"
    monkeypatch.chdir(tmp_path)
    own = runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed and "unfinished" not in printed
    check(own, printed)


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
