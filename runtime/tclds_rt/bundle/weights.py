"""Downloads the published weights of a pretrained model."""

import errno
import hashlib
from contextlib import suppress
from pathlib import Path

from tclds_rt.bundle.catalogue import PretrainedModel
from tclds_rt.errors import TcldsError, redact_url

_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def fetch_weights(model: PretrainedModel) -> Path:
    """Return the verified safetensors file of `model` in the Hugging Face cache, downloading it if necessary."""
    from huggingface_hub import hf_hub_download

    for force_download in (False, True):  # The second attempt replaces a damaged copy.
        try:
            path = Path(
                hf_hub_download(
                    model.repository, "model.safetensors", revision=model.revision, force_download=force_download
                )
            )
        except Exception as error:  # The hub client raises its HTTP library's errors, which differ between releases.
            if isinstance(error, OSError) and error.errno in _STORAGE_ERRNOS:
                raise TcldsError(
                    f"cannot store {model.repository} ({error.strerror}): set HF_HOME to a writable directory "
                    f"with {model.size_mb} MB free"
                ) from error
            raise TcldsError(
                f"cannot download {model.repository} ({_format_root_cause(error)}): {_get_connection_hint()}, "
                "or copy a bundle from another machine and pass --model"
            ) from error
        if hashlib.sha256(path.read_bytes()).hexdigest() == model.sha256:
            _remove_partial_downloads(path, model.sha256)
            return path
    raise TcldsError(f"{path} does not match the published SHA-256 of {model.repository}: check your proxy")


def _format_root_cause(error: BaseException) -> str:
    """Return the innermost cause of `error` on one line. The hub client wraps every error in generic advice."""
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split()) or type(error).__name__


def _get_connection_hint() -> str:
    from urllib.request import getproxies

    proxies = getproxies()
    for scheme in ("https", "all"):
        if proxy := proxies.get(scheme):
            address = redact_url(proxy if "://" in proxy else f"http://{proxy}")
            return f"check the proxy {address} ({scheme.upper()}_PROXY), which must be http, https, socks5 or socks5h"
    return "connect to the network once"


def _remove_partial_downloads(weights_path: Path, sha256: str) -> None:
    """Remove the interrupted downloads of the blob `sha256`. The hub client neither resumes nor deletes them."""
    with suppress(OSError):
        for partial_path in weights_path.parents[2].glob(f"blobs/{sha256}*.incomplete"):
            partial_path.unlink()
