"""The bundle of Vega that is kept between commands."""

import pytest
import vl_convert

from edgewise.report.vega import vega_script


@pytest.fixture
def bundled(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(vl_convert, "javascript_bundle", lambda _: calls.append(1) or "é\nscript")
    return calls


def test_it_is_made_again_only_if_it_is_damaged_or_of_another_version(bundled, tmp_path, monkeypatch):
    in_a_new_process = vega_script.__wrapped__
    assert (in_a_new_process(), in_a_new_process(), len(bundled)) == ("é\nscript", "é\nscript", 1)
    (kept,) = (tmp_path / "cache/edgewise").iterdir()
    kept.write_bytes(kept.read_bytes()[:-1])
    assert (in_a_new_process(), len(bundled)) == ("é\nscript", 2)
    kept.rename(kept.with_name(kept.name.replace(vl_convert.__version__, "0")))
    assert (in_a_new_process(), len(bundled)) == ("é\nscript", 3)


def test_a_cache_that_cannot_be_written_is_no_fault(bundled, tmp_path):
    (tmp_path / "cache").touch()
    assert vega_script.__wrapped__() == "é\nscript"
