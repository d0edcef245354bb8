"""Reads YOLO: one text file for each image, in `labels/` next to `images/`, or next to the image."""

from collections.abc import Sequence
from pathlib import Path

from tclds_rt.errors import TcldsError
from tclds_rt.images.annotations.index import FileIndex
from tclds_rt.images.annotations.pairing import list_paired_directories, pair_files
from tclds_rt.images.annotations.parsing import parse_label, read_text, report_parse_errors
from tclds_rt.images.annotations.records import Annotation, ReadResult, format_names
from tclds_rt.images.annotations.splits import is_voc_list, merge_splits
from tclds_rt.images.annotations.yolo_config import Config, ConfigFinder
from tclds_rt.images.annotations.yolo_rows import Row, find_endings, is_label_row, is_numeric, parse_row, split_rows
from tclds_rt.images.layouts import find_split_in_names

IMAGE_DIRECTORY_NAME = "images"
_UNLISTED_REASON = "images that are in none of the declared splits"


def read_annotations(index: FileIndex, result: ReadResult) -> None:
    """Add the YOLO annotations in `index` to `result`."""
    config_finder = ConfigFinder(index)
    rows_by_file = _read_label_files(index, config_finder)
    pairs = pair_files(index, dict.fromkeys(rows_by_file, ()), IMAGE_DIRECTORY_NAME, result)
    dataset_endings = find_endings(row for file in pairs.images for row in rows_by_file[file])
    annotated_images = {annotation.image for annotation in result.annotations}
    for file, image in pairs.images.items():
        if not (configs := config_finder.find_configs(file, image)):
            if image in annotated_images:  # A conversion of another format's file, which has the class names.
                continue
            raise TcldsError(f"{file}: nothing names its classes. Add the export's data.yaml or classes.txt")
        split = merge_splits(config.splits.get(image) for config in configs)
        is_listed = any(image in config.splits for config in configs)
        if not is_listed and not find_split_in_names((index.root.name, *index.get_directory_names(image))):
            if any(config.has_train_split for config in configs):
                result.record_skipped(_UNLISTED_REASON, image)
                continue
            for config in configs:
                if config.missing_test_list:
                    raise TcldsError(f"{config.file}: the list of test images, {config.missing_test_list}, is missing")
        rows = rows_by_file[file]
        has_keypoints = any(config.has_keypoints for config in configs)
        endings = find_endings(rows) or dataset_endings
        with report_parse_errors(file):
            boxes = [parse_row(row, _get_class_name(row[0], configs), has_keypoints, endings) for row in rows]
        result.annotations.append(Annotation(image, file, boxes, split=split, is_image_inferred=pairs.is_inferred))


def _read_label_files(index: FileIndex, config_finder: ConfigFinder) -> dict[Path, list[Row]]:
    """Return the rows of each text file that is a label file, and not a caption, a list or a note."""
    all_rows = {file: split_rows(read_text(file)) for file in index.get_files(".txt") if not is_voc_list(file)}
    label_files = {file for file, rows in all_rows.items() if _is_label_file(index, file, rows, config_finder)}
    label_directories = {file.parent for file in label_files if not index.get_images_under(file.parent)}
    return {
        file: rows
        for file, rows in all_rows.items()
        if file in label_files or (not rows and file.parent in label_directories)
    }


def _is_label_file(index: FileIndex, file: Path, rows: Sequence[Row], config_finder: ConfigFinder) -> bool:
    """Return whether the `rows` of `file` are labels, or should be because of where it is."""
    if rows and all(map(is_label_row, rows)):
        return True
    directories = list_paired_directories(index, file, IMAGE_DIRECTORY_NAME)
    if not (image_directory := next((path for path in directories if index.find_images(path, (file.name,))), None)):
        return False
    configs = config_finder.find_configs(file)
    has_names = bool(configs) and all(config.file != file for config in configs)
    has_numbers = any(map(is_numeric, rows))
    if image_directory != file.parent:
        return has_names or has_numbers
    return has_names and (has_numbers or not rows)  # Otherwise it is a caption.


def _get_class_name(index_text: str, configs: Sequence[Config]) -> str:
    """Return the name of the class `index_text`. Raise an error unless all `configs` that name it agree."""
    class_index = float(index_text)
    names = {config.file: config.names[int(class_index)] for config in configs if class_index in config.names}
    if not names:
        raise ValueError(f"class {index_text} is not among the {len(configs[0].names)} in {configs[0].file}")
    file, name = next(iter(names.items()))
    if any(other_name != name for other_name in names.values()):
        descriptions = format_names([f"{name!r} in {file}" for file, name in names.items()])
        raise TcldsError(f"class {index_text} has several names: {descriptions}. Remove the file that does not apply")
    return parse_label(name, file)
