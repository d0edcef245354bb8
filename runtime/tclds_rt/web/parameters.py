"""Parameters that several routes share. Class names are query parameters, since a path cannot contain `a/b` or `..`."""

from typing import Annotated

from fastapi import Depends, Path, Query

from tclds_rt.gallery.names import validate_class_name

_ID_LIMIT = 2**63  # SQLite's integers are signed and 64 bits wide


async def _parse_class_name(name: Annotated[str, Query(description="The exact name of the class.")]) -> str:
    return validate_class_name(name)  # an empty name would select the background


ClassName = Annotated[str, Depends(_parse_class_name)]
ImageId = Annotated[int, Path(ge=0, lt=_ID_LIMIT)]
AnchorId = Annotated[
    int | None,
    Query(
        alias="beside",
        ge=0,
        lt=_ID_LIMIT,
        description="The id of an image of the class. It identifies the class even after a rename.",
    ),
]
