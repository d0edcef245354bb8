"""Rejects input that a route would ignore. FastAPI drops it silently, and the client would assume that it applied."""

from typing import Any

from fastapi import HTTPException, Request

from tclds_rt.web.uploads import UPLOAD_FIELD

_FORM_TYPES = ("multipart/form-data", "application/x-www-form-urlencoded")


async def reject_unknown_parameters(request: Request) -> None:
    """Raise a 422 error that names each query parameter and form field that the route's OpenAPI operation lacks."""
    operation = _find_operation(request)
    query_names = [parameter["name"] for parameter in operation.get("parameters", ()) if parameter["in"] == "query"]
    body_types = operation.get("requestBody", {}).get("content", ())
    errors = []
    for name in request.query_params:
        if name not in query_names:
            errors.append(f"{name}: unknown query parameter")
        elif len(request.query_params.getlist(name)) > 1:
            errors.append(f"{name}: given more than once")
    if request.headers.get("content-type", "").lower().startswith(_FORM_TYPES) and "application/json" not in body_types:
        for name in await request.form():
            if name in query_names:
                errors.append(f"{name}: send it in the URL, not as a form field")
            elif name != UPLOAD_FIELD or not body_types:
                errors.append(f"{name}: unknown form field")
    elif not body_types and request.method != "GET" and await request.body() not in (b"", b"{}"):
        errors.append("this request takes no body")
    if errors:
        accepted = f"The query parameters are: {', '.join(query_names) or 'none'}"
        if _FORM_TYPES[0] in body_types:
            accepted += f". The form field is: {UPLOAD_FIELD}"
        raise HTTPException(422, f"{'; '.join(errors)}. {accepted}")


def _find_operation(request: Request) -> dict[str, Any]:
    state = request.app.state
    if not hasattr(state, "operations"):  # built on first use, so that it does not delay the start-up
        paths = request.app.openapi()["paths"].values()
        state.operations = {operation["operationId"]: operation for methods in paths for operation in methods.values()}
    return state.operations[request.scope["route"].name]
