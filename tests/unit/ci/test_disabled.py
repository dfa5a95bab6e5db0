import json

import pytest

from commands import assert_refused, rankwise_in_process
from rankwise.ci.disabled import read_issues, read_list, reenabled_issues

URL = "https://github.com/pytorch/pytorch/issues/113781"


KEY = "test_2d_fsdp_tp_ac_compile (__main__.TestDTensorCompileE2E)"


PASTED = """Skip to content
DISABLED test_2d_fsdp_tp_ac_compile (main.TestDTensorCompileE2E) #113781
Open
Platforms: linux, mac

This test fails on the main branch.
"""


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + PASTED.replace("\n", "\r\n"),
        PASTED.replace("DISABLED", "disabled").replace("Platforms: linux, mac", "PLATFORMS :  Linux ,MAC "),
        PASTED.replace(" ", "\xa0 ").replace("\n", "  \n  "),
        PASTED.replace("main.", "**main**.").replace("Platforms:", "**Platforms:**").replace(") #", ")\n#"),
        json.dumps([{"number": 113781, "title": f"DISABLED {KEY}", "body": "Platforms: linux, mac\r\n", "url": URL}]),
        PASTED.replace(" linux, mac", "\n- linux\n- mac"),
        PASTED.replace(" linux, mac", "\n\n* `Linux` (since May)\n* mac").replace("\n", "\r\n"),
        PASTED.replace(" linux, mac", "\n\nlinux\nmac"),
        PASTED.replace("Platforms: linux, mac", "### Platforms\n\n- [x] linux\n- [ ] win\n- [X] mac"),
        PASTED.replace("mac\n", "mac\n- flaky\n"),
    ],
    ids=["windows", "case", "spaces", "markdown", "gh", "list", "stars", "pasted list", "form", "other list"],
)
def test_an_issue_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "clean").write_text(PASTED)
    (tmp_path / "saved").write_bytes(saved.encode())
    assert read_issues(tmp_path / "saved", "pytorch/pytorch") == read_issues(tmp_path / "clean", "pytorch/pytorch")


def test_no_platforms_means_all(tmp_path):
    (tmp_path / "issue").write_text(PASTED.replace(" linux, mac", ""))
    assert read_issues(tmp_path / "issue", "pytorch/pytorch")[0][0].platforms == ()


def test_both_of_upstreams_list_forms(tmp_path):
    (tmp_path / "published").write_text(json.dumps({KEY: ["113781", URL, ["linux"]]}))
    checkout = json.dumps({f" {KEY} ": [URL, [" Linux"]]}, indent=1).replace("\n", "\r\n")
    (tmp_path / "checkout").write_bytes(b"\xef\xbb\xbf" + checkout.encode())
    assert read_list(tmp_path / "checkout") == read_list(tmp_path / "published")


def test_what_enables_a_test_again():
    environment = {"PR_BODY": f"closes #1, Resolved {URL}, prefixes #3", "COMMIT_MESSAGES": "FIXED #4"}
    assert reenabled_issues(environment | {"REENABLED_ISSUES": "5, 6"}) == {"1", "113781", "4", "5", "6"}


def test_a_damaged_list_is_refused_and_kept(tmp_path):
    (tmp_path / "issue").write_text(PASTED)
    (tmp_path / "list").write_text("{broken")
    assert_refused(rankwise_in_process("disabled", "import", "issue", "--list", "list", cwd=tmp_path), "not valid JSON")
    assert (tmp_path / "list").read_text() == "{broken"


@pytest.mark.parametrize(
    "repo", ["me/it", "https://github.com/me/it/", "git@github.com:me/it.git", "github.com/me/it/issues"]
)
def test_a_repository_may_be_given_by_its_url(tmp_path, repo):
    (tmp_path / "issue").write_text("DISABLED test_x (__main__.T) #12")
    done = rankwise_in_process("disabled", "import", "issue", "--list", "list.json", "--repo", repo, cwd=tmp_path)
    assert done.stdout.split()[-1] == "https://github.com/me/it/issues/12"
