"""Infers class names from the paths of directories that are dropped on the page. The user can correct them."""

from tclds_rt.images.directories import is_hidden_or_system_name
from tclds_rt.images.layouts import IMAGE_DIRECTORY_NAMES, parse_split_name


def infer_class_names(directories: list[str]) -> list[str | None]:
    """Return the class of each of `directories`: "" if it is unknown, and None for a hidden or system directory."""
    paths = {directory: directory.split("/") for directory in directories}
    paths = {directory: parts for directory, parts in paths.items() if not any(map(is_hidden_or_system_name, parts))}
    names = dict.fromkeys(paths, "")
    while (inner_paths := _strip_top_level(paths)) is not None:
        paths = inner_paths
    names |= {
        directory: parts[0] for directory, parts in paths.items() if parts[0].lower() not in IMAGE_DIRECTORY_NAMES
    }
    return list(map(names.get, directories))


def _strip_top_level(paths: dict[str, list[str]]) -> dict[str, list[str]] | None:
    """Remove a single root, or the split directories, from `paths`, and drop the test split.

    Return None if the top-level directories are the classes.
    """
    top_names = {parts[0] for parts in paths.values()}
    inner_paths = {directory: parts[1:] for directory, parts in paths.items() if parts[1:]}
    if inner_paths and len(top_names) > 1 and all(map(parse_split_name, top_names)):
        return {
            directory: parts
            for directory, parts in inner_paths.items()
            if parse_split_name(paths[directory][0]) != "test"
        }
    root_has_images = len(inner_paths) < len(paths)
    subdirectory_names = {parts[0] for parts in inner_paths.values()}
    min_subdirectory_count = 2 if root_has_images else 1
    return inner_paths if len(top_names) == 1 and len(subdirectory_names) >= min_subdirectory_count else None
