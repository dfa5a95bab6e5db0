"""Read the outcomes of an inner pytest run the way a CI system does."""

from xml.etree import ElementTree


def read_outcomes(path):
    """Test name -> (outcome, text)."""
    outcomes = {}
    for case in ElementTree.parse(path).iter("testcase"):
        marks = [child for child in case if child.tag in ("failure", "error", "skipped")]
        if not marks:
            outcomes.setdefault(case.get("name"), ("passed", ""))
            continue
        kind = "xfailed" if marks[0].get("type") == "pytest.xfail" else marks[0].tag
        outcomes[case.get("name")] = (kind, f"{marks[0].get('message')}\n{marks[0].text}")
    return outcomes
