import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tclds_rt import TcldsError
from tclds_rt.web.tokens import get_token_path, resolve_token


def test_concurrent_servers_share_one_private_token():
    with ThreadPoolExecutor() as pool:
        (token,) = set(pool.map(resolve_token, ["127.0.0.1", "::1", "0.0.0.0", "::"], [None] * 4))
    assert get_token_path().read_text().strip() == token == resolve_token("127.0.0.1", token)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (get_token_path(), get_token_path().parent)] == [0o600, 0o700]


def test_token_is_optional_only_on_loopback():
    assert resolve_token("127.0.0.1", None, required=False) is resolve_token("::1", None, required=False) is None
    for address in ("0.0.0.0", "::", "192.0.2.1"):
        with pytest.raises(TcldsError, match="needs a token"):
            resolve_token(address, None, required=False)


@pytest.mark.parametrize("token", ["", "short", "sixteen letters and spaces"])
def test_weak_token_is_rejected(token):
    with pytest.raises(TcldsError, match="16 or more"):
        resolve_token("0.0.0.0", token)


def test_world_readable_token_is_replaced():
    exposed_token = resolve_token("::1", None)
    get_token_path().chmod(0o644)
    assert resolve_token("::1", None) == resolve_token("::1", None) != exposed_token
    assert stat.S_IMODE(get_token_path().stat().st_mode) == 0o600


def test_invalid_token_file_is_not_overwritten():
    resolve_token("::1", None)
    get_token_path().write_text("my notes")
    with pytest.raises(TcldsError, match="does not contain a valid token"):
        resolve_token("::1", None)
    assert get_token_path().read_text() == "my notes"


def test_unwritable_directory_gives_temporary_token(data_directory, caplog):
    (data_directory / "tclds").touch()
    assert resolve_token("::1", None) != resolve_token("::1", None)
    assert "only for this run" in caplog.text
