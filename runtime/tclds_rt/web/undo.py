"""The registry of gallery mutations that can still be undone."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from fastapi import Depends, Query, Request, Response

from tclds_rt.errors import TcldsError

IMAGE_RETENTION_SECONDS = 60.0
UNDO_HEADER = "Undo"
_MAX_ACTIONS = 4096
_ID_BYTES = 8


class UndoAction(NamedTuple):
    run: Callable[[], None]
    contains_images: bool = False
    """If true, the action expires after `IMAGE_RETENTION_SECONDS`, so that erased images also leave the memory."""


class UndoRegistry:
    def __init__(self) -> None:
        self._actions: dict[str, UndoAction] = {}
        self._id_prefix = secrets.token_hex(_ID_BYTES)  # distinguishes the ids of an earlier process
        self._actions_lock = threading.Lock()
        self._run_lock = threading.Lock()

    def add_action(self, action: UndoAction) -> str:
        """Store `action` and return its id. Beyond `_MAX_ACTIONS`, the oldest action is evicted."""
        action_id = self._id_prefix + secrets.token_hex(_ID_BYTES)
        with self._actions_lock:
            self._actions[action_id] = action
            if len(self._actions) > _MAX_ACTIONS:
                del self._actions[next(iter(self._actions))]
        if action.contains_images:
            expiry_timer = threading.Timer(IMAGE_RETENTION_SECONDS, self._remove_action, [action_id])
            expiry_timer.daemon = True
            expiry_timer.start()
        return action_id

    def run_action(self, action_id: str) -> None:
        """Run and remove the action `action_id`. If it fails it stays, since it may have the only copy of images."""
        if not action_id.startswith(self._id_prefix):
            raise TcldsError("the server has restarted since that change")
        with self._run_lock:
            if (action := self._actions.get(action_id)) is None:
                raise TcldsError("that change has already been undone, or its undo has expired")
            action.run()
            self._remove_action(action_id)

    def has_action(self, action_id: str) -> bool:
        return action_id in self._actions

    def _remove_action(self, action_id: str) -> None:
        with self._actions_lock:
            self._actions.pop(action_id, None)


@dataclass
class _UndoRequest:
    request: Request
    response: Response
    undoable: Annotated[bool, Query(description="Return an `Undo` header with the id for `/api/undo`.")] = False

    def register_action(self, action: UndoAction | None) -> None:
        """Store `action` and put its id in the response, if the client requested that."""
        if self.undoable and action:
            self.response.headers[UNDO_HEADER] = self.request.app.state.undo_registry.add_action(action)


UndoRequest = Annotated[_UndoRequest, Depends()]
