"""The model classes that Triton's Python back end runs. Only that back end's process can import this module.

Exported model repositories import `Classify` and `Find` from here, so those names must not change.
"""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import triton_python_backend_utils as triton

from tclds_rt.classifier import Classifier
from tclds_rt.errors import TcldsError, escape_unprintable
from tclds_rt.gallery.store import EmptyGalleryError
from tclds_rt.recognition.task import Task
from tclds_rt.triton.batching import BatchProcessor, Outcome
from tclds_rt.triton.inputs import Request, RequestError
from tclds_rt.triton.settings import parse_classifier_arguments

_WARM_UP_SHAPE = (1, 480, 640, 3)

log = logging.getLogger(__name__)


class _Model:
    """One model instance, which runs in its own process. Triton defines the method names."""

    task: ClassVar[Task]

    def initialize(self, instance: Mapping[str, str]) -> None:
        """Open the classifier that `instance`, Triton's description of this model instance, configures."""
        library_logger = logging.getLogger("tclds_rt")
        library_logger.setLevel(logging.INFO)
        library_logger.addHandler(_TritonLogHandler())
        self._classifier = Classifier(**parse_classifier_arguments(instance))
        self._processor = BatchProcessor(self._classifier.get_predictor(self.task), self._classifier.threads)
        # Warm up, so that "ready" means that the networks and the gallery are loaded, and the first request is fast.
        warm_up_request = Request("", {"rgb": np.zeros(_WARM_UP_SHAPE, np.uint8)})
        (outcome,) = self._processor.process_requests([warm_up_request])
        if isinstance(outcome, EmptyGalleryError):
            log.warning("Requests fail until a class is enrolled: %s", outcome)
        elif isinstance(outcome, Exception):
            raise outcome

    def execute(self, requests: list[Any]) -> list[Any]:
        """Return an `InferenceResponse` for each of `requests`, in order."""
        outcomes = self._processor.process_requests(list(map(_convert_request, requests)))
        return list(map(_create_response, outcomes))

    def finalize(self) -> None:
        self._classifier.close()


class Classify(_Model):
    task = Task.CLASSIFY


class Find(_Model):
    task = Task.FIND


class _TritonLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write_log = triton.Logger.log_info if record.levelno < logging.WARNING else triton.Logger.log_warn
        write_log(self.format(record).encode(errors="backslashreplace").decode())


def _convert_request(triton_request: Any) -> Request:
    """Return `triton_request` as a `Request`, whose arrays are views of Triton's shared memory."""
    try:
        request_id = triton_request.request_id()
    except UnicodeDecodeError as error:  # The HTTP front end accepts arbitrary bytes.
        request_id = error.object.decode(errors="replace")
    return Request(request_id, {tensor.name(): tensor.as_numpy() for tensor in triton_request.inputs()})


def _create_response(outcome: Outcome) -> Any:
    if not isinstance(outcome, Exception):
        return triton.InferenceResponse([triton.Tensor("json", np.array(outcome, object)[:, None])])
    if isinstance(outcome, RequestError):
        code = triton.TritonError.INVALID_ARG
    elif isinstance(outcome, EmptyGalleryError):
        code = triton.TritonError.UNAVAILABLE
    else:
        code = triton.TritonError.INTERNAL
        log.error("A request failed: %s", outcome, exc_info=None if isinstance(outcome, TcldsError) else outcome)
    return triton.InferenceResponse(error=triton.TritonError(escape_unprintable(outcome), code))
