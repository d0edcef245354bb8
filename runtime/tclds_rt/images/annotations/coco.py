"""Reads COCO: one JSON file for many images, whose paths are relative to one image directory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from tclds_rt.images.annotations.geometry import (
    MIN_POLYGON_POINTS,
    create_polygon_object,
    create_rotated_object,
    parse_points,
)
from tclds_rt.images.annotations.index import FileIndex, PathParts, split_path
from tclds_rt.images.annotations.masks import Mask, Polygons, RunLengthMask, compute_mask_bounds
from tclds_rt.images.annotations.parsing import parse_label, parse_size, read_text, report_parse_errors
from tclds_rt.images.annotations.records import (
    MISSING_IMAGE_REASON,
    NO_AREA_REASON,
    Annotation,
    LabelledBox,
    ReadResult,
)
from tclds_rt.images.annotations.references import (
    find_search_scope,
    list_image_directories,
    resolve_references,
    search_references,
)
from tclds_rt.images.annotations.splits import find_split_in_words
from tclds_rt.images.boxes import Box
from tclds_rt.images.layouts import Split, find_split_in_names, parse_split_name

JsonObject: TypeAlias = dict[str, Any]

_SECTION_PATTERN = re.compile(r'"(images|annotations|categories)"\s*:')
_SECTIONS = frozenset(["images", "annotations", "categories"])
_FILE_NAME_PATTERN = re.compile(
    r"(?:(instances|person_keypoints|captions|stuff|panoptic|labels|image_info)_)?(.*)", re.S
)
_DETECTION_TASK = "instances"
_FIFTYONE_IMAGE_DIRECTORY = "data"
_CORNERS_BOX_MODE = 0  # Values of Detectron2's `bbox_mode`.
_STANDARD_BOX_MODE = 1


def read_annotations(index: FileIndex, result: ReadResult) -> None:
    """Add the COCO annotations in `index` to `result`."""
    unresolved_files = []
    resolved_images: set[Path] = set()
    for file, content in _load_files(index):
        with report_parse_errors(file):
            references = [_get_reference(entry) for entry in content["images"]]
            if images := resolve_references(index, references, _list_base_directories(index, file), file):
                resolved_images.update(images.values())
                _add_annotations(index, file, content, images, result)
            else:
                unresolved_files.append((file, content, references))
    for file, content, references in unresolved_files:
        scope = next(iter(_list_subset_directories(index, file)), None) or find_search_scope(index, file.parent)
        split = _find_split(index, file)
        images = search_references(index, dict.fromkeys(references, file), scope, split, resolved_images)
        with report_parse_errors(file):
            _add_annotations(index, file, content, images, result)


def _load_files(index: FileIndex) -> Iterator[tuple[Path, JsonObject]]:
    """Yield each COCO file with its content, except another task's file for a subset that has an `instances_` file."""
    for file in index.get_files(".json"):
        task, subset = _split_file_name(file)
        if task not in (None, _DETECTION_TASK) and file.with_stem(f"{_DETECTION_TASK}_{subset}").is_file():
            continue
        text = read_text(file)
        if len(set(_SECTION_PATTERN.findall(text))) < len(_SECTIONS) - 1:  # A truncated file may lack one.
            continue
        with report_parse_errors(file):
            content = json.loads(text)
            is_coco = isinstance(content, dict) and content.keys() >= _SECTIONS
            is_detection = is_coco and not any("caption" in item for item in content["annotations"][:1])
        if is_detection:
            yield file, content


def _split_file_name(file: Path) -> tuple[str | None, str]:
    """Return the task and the subset in a file name such as `instances_val2017.json`."""
    match = _FILE_NAME_PATTERN.fullmatch(file.stem)
    assert match
    return match[1], match[2]


def _find_split(index: FileIndex, file: Path) -> Split | None:
    return find_split_in_words(file.stem) or find_split_in_names(reversed(index.get_directory_names(file)))


def _list_parent_directories(index: FileIndex, file: Path) -> list[Path]:
    """Return the directory that contains the images of `file` at some depth, after its image directories."""
    scope = find_search_scope(index, file.parent)
    if scope == file.parent != index.root and scope.name.lower() == "annotations":  # Its images are masks.
        scope = scope.parent
    return [
        *list_image_directories(index, scope),
        *filter(None, [index.find_path(scope, [_FIFTYONE_IMAGE_DIRECTORY])]),
        scope,
    ]


def _list_subset_directories(index: FileIndex, file: Path) -> list[Path]:
    """Return the image directories that are named after the subset of `file`, such as `val2017` or `images/val`."""
    parents = _list_parent_directories(index, file)
    own_names = file.parent.parts[len(parents[-1].parts) :]
    candidates = [(_split_file_name(file)[1],), own_names, own_names[1:]]
    paths = [index.find_path(parent, names) for names in candidates if names for parent in parents]
    directories = [path for path in paths if path and path.is_dir() and not file.is_relative_to(path)]
    directories = [path for path in directories if index.get_images_under(path) or parse_split_name(path.name)]
    if not directories and (split := _find_split(index, file)):
        subdirectories = (path for parent in parents for path in index.list_split_directories(parent))
        directories = [path for path in subdirectories if parse_split_name(path.name) == split]
    return directories


def _list_base_directories(index: FileIndex, file: Path) -> list[Path]:
    subsets = _list_subset_directories(index, file)
    subset_images = [directory for subset in subsets for directory in list_image_directories(index, subset)]
    return list(dict.fromkeys([*subsets, *subset_images, file.parent, *_list_parent_directories(index, file)]))


def _get_reference(entry: JsonObject) -> PathParts:
    if not (parts := split_path(entry.get("file_name") or entry.get("coco_url") or "")):
        raise ValueError(f"image {entry.get('id')} has no file_name")
    return parts


def _add_annotations(
    index: FileIndex, file: Path, content: JsonObject, images: dict[PathParts, Path], result: ReadResult
) -> None:
    """Add the annotations in `content`, from `file`, to `result`. `images` has the image of each existing path."""
    entries = _index_by_id(content["images"], "image", "file_name")
    categories = _index_by_id(content["categories"], "category", "name")
    items_by_image: dict[str, list[JsonObject]] = {}
    for item in content["annotations"]:
        items_by_image.setdefault(_parse_id(item["image_id"]), []).append(item)
    for image_id in sorted(items_by_image.keys() - entries.keys()):
        result.record_skipped(MISSING_IMAGE_REASON, f"image_id {image_id} in {file}")
    has_only_crowds = all(map(_has_crowd_flag, content["annotations"]))
    split = find_split_in_words(file.stem)
    if file.parent != index.root and len(index.list_split_directories(file.parent.parent)) > 1:
        split = parse_split_name(file.parent.name) or split
    info = content.get("info")
    # Label Studio states the stored size, but its coordinates refer to the upright image that the browser shows.
    is_upright = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    for image_id, entry in entries.items():
        reference = _get_reference(entry)
        if reference not in images:
            if image_id in items_by_image:
                result.record_skipped(MISSING_IMAGE_REASON, f"{Path(*reference)} in {file}")
            continue
        boxes: list[LabelledBox] = []
        crowds: list[LabelledBox] = []
        for item in items_by_image.get(image_id, ()):
            if (category := categories.get(_parse_id(item["category_id"]))) is None:
                raise ValueError(f"category_id {item['category_id']} is not in 'categories'")
            if parsed := _parse_object(parse_label(category["name"], file), item):
                # CVAT sets `iscrowd` on every painted mask, because COCO reserves run-length masks for crowds.
                is_painted = isinstance(parsed.mask, RunLengthMask) and (has_only_crowds or _is_from_cvat(item))
                (crowds if _has_crowd_flag(item) and not is_painted else boxes).append(parsed)
            else:
                result.record_skipped(NO_AREA_REASON, f"{Path(*reference)} in {file}")
        size = parse_size(entry.get("width"), entry.get("height"))
        result.annotations.append(
            Annotation(images[reference], file, boxes, size, split, crowds, is_upright, is_list_entry=True)
        )


def _index_by_id(entries: list[JsonObject], kind: str, name_key: str) -> dict[str, JsonObject]:
    entries_by_id: dict[str, JsonObject] = {}
    for entry in entries:
        first_name = entries_by_id.setdefault(_parse_id(entry["id"]), entry).get(name_key)
        if first_name != entry.get(name_key):
            raise ValueError(f"{first_name!r} and {entry.get(name_key)!r} have the same {kind} id, {entry['id']}")
    return entries_by_id


def _parse_id(value: object) -> str:
    """Return the same key for an id that is written as 7, 7.0, "7" or "007"."""
    text = str(value).strip().removesuffix(".0")
    return str(int(text)) if text.isdecimal() else text


def _has_crowd_flag(item: JsonObject) -> bool:
    return str(item.get("iscrowd")).lower() in ("1", "1.0", "true")


def _is_from_cvat(item: JsonObject) -> bool:
    return "occluded" in _get_attributes(item)


def _get_attributes(item: JsonObject) -> JsonObject:
    return item["attributes"] if isinstance(item.get("attributes"), dict) else {}


def _parse_object(label: str, item: JsonObject) -> LabelledBox | None:
    """Return the object of the annotation `item`, or None if it has no area."""
    mask = _parse_segmentation(item.get("segmentation"))
    values = item.get("bbox") or []
    values = list(map(float, json.loads(values) if isinstance(values, str) else values))
    if not any(values):
        if isinstance(mask, Polygons):
            return create_polygon_object(label, mask.outlines)
        bounds = compute_mask_bounds(mask) if isinstance(mask, RunLengthMask) else None
        return LabelledBox(label, bounds, mask) if bounds else None
    box_mode = int(item.get("bbox_mode", _STANDARD_BOX_MODE))
    if len(values) != len(Box._fields) or box_mode not in (_CORNERS_BOX_MODE, _STANDARD_BOX_MODE):
        raise ValueError(f"the bbox {values} is not left, top, width and height in pixels")
    left, top, width, height = values
    box = Box(*values) if box_mode == _CORNERS_BOX_MODE else Box(left, top, left + width, top + height)
    if mask:
        return LabelledBox(label, box, mask)
    return create_rotated_object(label, box, float(_get_attributes(item).get("rotation") or 0))


def _parse_segmentation(segmentation: Any) -> Mask | None:
    if isinstance(segmentation, dict) and segmentation.get("counts"):
        height, width = segmentation["size"]
        return RunLengthMask(segmentation["counts"], parse_size(width, height))
    if not segmentation or not isinstance(segmentation, list):
        return None
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    if all(len(polygon) == 2 for polygon in polygons):  # One polygon, written as a list of points.
        polygons = [[value for point in polygons for value in point]]
    # Malformed polygons are common next to a valid `bbox`, so they are not an error.
    valid_polygons = (
        polygon for polygon in polygons if len(polygon) >= 2 * MIN_POLYGON_POINTS and len(polygon) % 2 == 0
    )
    outlines = [parse_points(polygon) for polygon in valid_polygons if not isinstance(polygon[0], list)]
    return Polygons(outlines) if outlines else None
