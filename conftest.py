from collections import Counter

pytest_plugins = ["pytester"]


def pytest_terminal_summary(terminalreporter):
    """What the passes have proven, and why anything is an expected failure."""
    stats = terminalreporter.stats
    proven = Counter(text for r in stats.get("passed", ()) for name, text in r.user_properties if name == "proven")
    for text, count in proven.items():
        terminalreporter.write_line(f"{count} proved that {text}")
    for reason, count in Counter(report.wasxfail for report in stats.get("xfailed", ())).items():
        terminalreporter.write_line(f"{count} expected to fail, for torch's bug {reason}")
