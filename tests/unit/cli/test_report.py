from html.parser import HTMLParser

from expecttest import assert_expected_inline

from commands import assert_refused, rankwise_in_process
from stored_results import STORED, line, write_results


def report(folder, before, after, *flags):
    write_results(folder / "before", before, day=0)
    write_results(folder / "after", after)
    return rankwise_in_process("report", "after", "--against", "before", *flags, cwd=folder)


def test_the_wording(tmp_path):
    many = [f"t::{number}" for number in range(45)]
    before = [(test, "passed") for test in (*many, "t::gone", "t::skips", "t::flaky")]
    before += [("t::old", "failed"), ("t::fixed", "failed")]
    after = [(test, "failed", {"signature": "TypeError: networkx"}) for test in many]
    after += [("t::skips", "skipped"), ("t::flaky", "failed"), ("t::flaky", "passed"), ("t::old", "failed")]
    after += [("t::fixed", "passed", {"remaining": 1})]
    done = report(tmp_path, before, after)
    assert done.returncode == 1
    assert_expected_inline(
        done.stdout.replace("×", "x"),
        """\
2 passed, 46 failed, 1 skipped
newly failing (45):
  45 x TypeError: networkx   (t::0, t::1, t::2, ...)
still failing (1):
  1 x KeyError   (t::old)
unfinished runs, by their last test (1):
  t::fixed
vanished (1):
  t::gone
turned into skips (1):
  t::skips
flaky (1):
  t::flaky
fixed (1):
  t::fixed
""",
    )


def test_an_old_failure_alone_is_status_0(tmp_path):
    assert report(tmp_path, [("t::a", "failed")], [("t::a", "failed")]).returncode == 0


def test_names_and_errors_stay_text_in_the_page(tmp_path):
    text = '"><script>alert(1)</script><img src=x>'
    more = dict.fromkeys(["signature", "message", "rerun", "torch", "backend"], text)
    report(tmp_path, [], [(f"t::{text}", "failed", more)], "--html", "page.html")
    tags = set()
    data = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = data.append
    parser.feed((tmp_path / "page.html").read_text())
    assert not tags & {"script", "img", "link"}
    assert f"t::{text}" in data
    assert "Needs attention" in data


def test_a_field_of_the_wrong_type_gets_one_line(tmp_path):
    (tmp_path / "out").write_text(STORED + line(remaining="3"))
    assert_refused(rankwise_in_process("report", tmp_path / "out"), "line 2: `remaining`")
