import os
import zipfile

from rankwise.revisions.releases import Releases


def test_the_releases_are_those_of_the_index_in_pips_configuration(tmp_path, monkeypatch):
    (index := tmp_path / "index" / "torch").mkdir(parents=True)
    for version in ("90.1.0", "90.2.0", "90.3.0"):
        with zipfile.ZipFile(index / f"torch-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(
                f"torch-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}"
            )
    (index / "index.html").write_text("".join(f'<a href="{each.name}">{each.name}</a>' for each in index.iterdir()))
    (tmp_path / "pip.conf").write_text(f"[install]\nindex-url = {index.parent.as_uri()}\nextra-index-url =")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    tried = []
    found = Releases("90.1.0", "90.3.0", [], print).search(lambda version: tried.append(version) or "good")
    assert (tried, found) == (["90.2.0"], ("90.2.0", "90.3.0", []))
