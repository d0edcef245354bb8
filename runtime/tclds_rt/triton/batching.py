"""Runs inference on a dynamic batch, so that each request succeeds or fails independently."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from tclds_rt.iterators import batched, map_with_prefetch
from tclds_rt.recognition.task import Predictor
from tclds_rt.tasks.classification.result import Result
from tclds_rt.tasks.detection.result import Detections
from tclds_rt.triton.inputs import Query, Request, read_queries

Outcome: TypeAlias = list[str] | Exception
"""The JSON result for each image of a request, or the request's error."""


@dataclass(frozen=True)
class BatchProcessor:
    predictor: Predictor
    decoder_thread_count: int

    def process_requests(self, requests: list[Request]) -> Iterator[Outcome]:
        """Yield the outcome of each of `requests`, in order. Other threads decode the next ones during inference."""
        batch_size = self.predictor.batch_size
        decoded_requests = map_with_prefetch(self._decode_request, requests, self.decoder_thread_count, batch_size)
        for batch in batched(decoded_requests, batch_size):
            outcomes = iter(self._run_inference([decoded for decoded in batch if not isinstance(decoded, Exception)]))
            yield from (decoded if isinstance(decoded, Exception) else next(outcomes) for decoded in batch)

    def _decode_request(self, request: Request) -> list[Query] | Exception:
        try:
            return read_queries(request, self.predictor.min_frame_size)
        except Exception as error:
            return error

    def _run_inference(self, requests: list[list[Query]]) -> list[Outcome]:
        try:
            results = iter(self.predictor.predict([query.frame for query in itertools.chain(*requests)]))
            return [[_format_json(query, next(results)) for query in queries] for queries in requests]
        except Exception as error:
            if len(requests) == 1:
                return [error]
        # Retry each request alone: one image may be the cause, for example by overflowing FP16.
        return [outcome for queries in requests for outcome in self._run_inference([queries])]


def _format_json(query: Query, result: Result | Detections) -> str:
    full_frame_result = result if query.box is None else result.to_full_frame(query.box)
    return json.dumps({"source": query.source, **full_frame_result.as_dict()})
