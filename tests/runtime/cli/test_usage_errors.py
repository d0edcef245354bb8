import pytest

from tests.runtime.cli.commands import run_cli


@pytest.mark.slow
def test_usage_error_hides_camera_password():
    process = run_cli("serve", "admin:secret@host/live")
    assert process.returncode == 2
    assert "host/live" in process.stderr
    assert "secret" not in process.stderr
