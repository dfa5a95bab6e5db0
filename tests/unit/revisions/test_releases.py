from rankwise.revisions.releases import Releases


def test_releases_are_narrowed_past_skips(monkeypatch):
    truth = {"2.2.0": "good", "2.3.0": "skip", "2.4.0": "good", "2.9.0": "skip", "2.10.0": "bad", "2.11.0": "bad"}
    monkeypatch.setattr(Releases, "_between", lambda self: list(truth))
    assert Releases("2.1.0", "2.12.0", [], print).search(truth.get) == ("2.4.0", "2.10.0", ["2.9.0"])
