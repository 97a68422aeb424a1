"""The tables, and whether they meet the targets."""

_RIGHT_SHARE = 0.95
_CLOSE_SHARE = 0.90
_CLOSE_ERROR = 0.10


def _named(cause, ranks):
    return f"`{cause}`" + (f" on {', '.join(map(str, ranks))}" if ranks else "")


def _table(headings, rows):
    if not rows:
        return []
    return ["| " + " | ".join(row) + " |" for row in (headings, ["---"] * len(headings), *rows)]


def score(faults, healthy):
    """Markdown, and whether every target is met.

    `faults` holds (name, cause, ranks, measured speed-up, report), and `healthy` (name, report).
    """
    rows, right, close = [], 0, 0
    for name, cause, ranks, measured, report in faults:
        top = next(iter(report["findings"]), None)
        is_right = bool(top) and (top["cause"], top["ranks"]) == (cause, ranks)
        predicted = top and top["speedup"]
        # To give no figure is to promise no gain, which is right only if there is none.
        error = (predicted or 1) / measured - 1
        is_close = abs(error) <= _CLOSE_ERROR
        right, close = right + is_right, close + is_close
        found = _named(top["cause"], top["ranks"]) if top else "none"
        rows.append(
            [
                name,
                _named(cause, ranks),
                found + " **miss**" * (not is_right),
                f"{predicted:.2f}" if predicted else "none",
                f"{measured:.2f}",
                f"{error:+.0%}" + " **miss**" * (not is_close),
            ]
        )
    lines = _table(["Fault", "Planted", "Top finding", "Predicted", "Measured", "Error"], rows)

    rows = []
    for name, report in healthy:
        found = ", ".join(_named(f["cause"], f["ranks"]) for f in report["findings"])
        step_ms = f"{report['step_ms']['p50']:.0f}"
        rows.append([name, str(report["steps"]), step_ms, f"{found} **miss**" if found else "none"])
    lines += ["", *_table(["Healthy run", "Steps", "Median step, ms", "Findings"], rows), ""]

    quiet = sum(not report["findings"] for _, report in healthy)
    targets = [
        ("Top finding has the right cause and ranks", right, len(faults), _RIGHT_SHARE),
        (f"Predicted speed-up is within {_CLOSE_ERROR:.0%}", close, len(faults), _CLOSE_SHARE),
        ("Healthy runs with no finding", quiet, len(healthy), 1),
    ]
    rows = [
        [what, f"{hits} of {count}", f"{share:.0%}", "yes" if hits / count >= share else "**no**"]
        for what, hits, count, share in targets
        if count
    ]
    lines += _table(["Measure", "Result", "Target", "Met"], rows)
    return "\n".join(lines).strip(), all(row[-1] == "yes" for row in rows)
