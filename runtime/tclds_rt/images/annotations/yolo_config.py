"""Reads the class names and splits of a YOLO data set: Ultralytics' YAML, Darknet's `obj.data`, or a list of names."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tclds_rt.images.annotations.index import ABSOLUTE_ANCHOR, FileIndex, PathParts, split_path
from tclds_rt.images.annotations.parsing import read_text, report_parse_errors
from tclds_rt.images.annotations.references import list_image_directories
from tclds_rt.images.annotations.splits import merge_splits, read_image_list
from tclds_rt.images.annotations.yolo_rows import is_label_row, split_rows
from tclds_rt.images.directories import IMAGE_SUFFIXES, is_hidden_or_system_name
from tclds_rt.images.layouts import IMAGE_DIRECTORY_NAMES, SPLITS, Split, find_split_in_names, parse_split_name

_NAME_LIST_NAMES = ("classes.txt", "labels.txt")
_NAME_LIST_SUFFIXES = (".names", ".labels")
_LIST_SUFFIX = ".txt"
_YAML_SUFFIXES = (".yaml", ".yml")
_YAML_NULLS = ("", "~", "null", "None")


class Config(NamedTuple):
    """The content of one file that describes a data set."""

    file: Path
    names: Mapping[int, str]
    has_keypoints: bool = False
    splits: Mapping[Path, Split | None] = {}
    """The split of each image that the file lists."""
    has_train_split: bool = False
    missing_test_list: str | None = None


class ConfigFinder:
    """Finds the configuration files of the label files in `index`, and reads each once."""

    def __init__(self, index: FileIndex) -> None:
        self._index = index
        self._configs_by_directory: dict[Path, list[Config]] = {}

    def find_configs(self, label_file: Path, image: Path | None = None) -> list[Config]:
        """Return the configurations in the nearest directory that has any, and those above it that list `image`."""
        configs: list[Config] = []
        for directory in self._iterate_directories(label_file):
            if directory not in self._configs_by_directory:
                self._configs_by_directory[directory] = self._read_directory(directory)
            candidates = self._configs_by_directory[directory]
            configs += [config for config in candidates if not configs or image in config.splits]
        return configs

    def _iterate_directories(self, file: Path) -> Iterator[Path]:
        """Yield the parents of `file`, and pass the root only if it is a part of a data set, such as its `train/`."""
        directory = self._index.root
        yield from file.parents[: len(file.parts) - len(directory.parts)]
        while parse_split_name(directory.name) or directory.name.lower() in IMAGE_DIRECTORY_NAMES:
            directory = directory.parent
            yield directory

    def _read_directory(self, directory: Path) -> list[Config]:
        if directory == self._index.root.parent and self._configs_by_directory.get(self._index.root):
            return []  # The root is a whole data set, although it is named like a split.
        files = [file for file in sorted(directory.glob("*.*")) if not is_hidden_or_system_name(file.name)]
        yaml_files = [file for file in files if file.suffix.lower() in _YAML_SUFFIXES]
        own_files = [file for file in yaml_files if file.stem in ("data", directory.name)]
        if own_configs := list(filter(None, map(self._read_yaml, own_files))):
            return own_configs
        darknet_configs = list(filter(None, (self._read_darknet(file) for file in files if file.suffix == ".data")))
        name_lists = [file for file in files if file.name in _NAME_LIST_NAMES or file.suffix in _NAME_LIST_SUFFIXES]
        list_configs = [Config(file, names) for file in name_lists if (names := _read_names(file))]
        return [*filter(None, map(self._read_yaml, yaml_files)), *(darknet_configs or list_configs)]

    def _read_yaml(self, file: Path) -> Config | None:
        if not file.is_file() or "names" not in (text := read_text(file, errors="replace")):
            return None
        with report_parse_errors(file):
            content = yaml.load(text, yaml.BaseLoader)  # Keeps the class names `no` and `007` as text.
            if not isinstance(content, dict) or not isinstance(content.get("names"), list | dict):
                return None
            names = content["names"]
            items = enumerate(names) if isinstance(names, list) else names.items()
            config = Config(file, {int(class_index): name for class_index, name in items}, "kpt_shape" in content)
            return self._add_splits(config, file.parent, content)

    def _read_darknet(self, file: Path) -> Config | None:
        lines = read_text(file).splitlines() if file.is_file() else []
        content = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}
        names_file = self._locate_path(file.parent, split_path(content.get("names", "")))
        if not content.get("names") or not names_file:
            return None
        return self._add_splits(Config(names_file, _read_names(names_file)), file.parent, content)

    def _add_splits(self, config: Config, directory: Path, content: Mapping[str, Any]) -> Config:
        """Return `config` with the splits in `content`. Each is one or more directories, list files or images."""
        prefix = content.get("path") or os.curdir
        targets: dict[Path, Split | None] = {}
        for split in (*SPLITS, None):  # If several splits have the same path, it is not held out, so the first applies.
            for text in _list_split_paths(content, split):
                if target := self._locate_split(directory, prefix, text):
                    targets.setdefault(target, split)
                elif split == "test" and text.endswith(_LIST_SUFFIX):
                    config = config._replace(missing_test_list=text)
        splits: dict[Path, Split | None] = {}
        for target, split in targets.items():
            for image, image_split in self._list_split_images(target, split, directory):
                splits[image] = merge_splits([image_split, splits.get(image)])
        return config._replace(splits=splits, has_train_split="train" in splits.values())

    def _locate_split(self, directory: Path, prefix: str, text: str) -> Path | None:
        """Return the path `text`, which is relative to the data set's directory `prefix`, of a file in `directory`."""
        parts = split_path(text)
        full_parts = parts if parts[:1] == (ABSOLUTE_ANCHOR,) else split_path(f"{prefix}/{text}")
        if target := self._locate_path(directory, full_parts, may_be_empty=not parts):
            return target
        if prefix == os.curdir or os.pardir in parts:
            return None
        # The data set's directory may have been renamed.
        targets = [path for child in directory.glob("*/") if (path := self._index.find_path(child, parts))]
        return targets[0] if len(targets) == 1 else None

    def _locate_path(self, directory: Path, parts: PathParts, may_be_empty: bool = False) -> Path | None:
        """Return the longest tail of `parts` that exists in `directory`, since the head may be another machine's."""
        for start in range(len(parts) + may_be_empty):
            tail = parts[start:]
            if os.pardir not in tail and (path := self._index.find_path(directory, tail)):
                # A missing `test/images` is not the `images` of the other splits.
                parent_name = parts[start - 1] if start else directory.name
                is_other_split = parent_name != directory.name and parse_split_name(parent_name)
                if not (is_other_split and len(tail) == 1 and path.name.lower() in IMAGE_DIRECTORY_NAMES):
                    return path
        return self._index.find_path(directory, parts) if parts else None

    def _list_split_images(
        self, target: Path, split: Split | None, directory: Path
    ) -> Iterator[tuple[Path, Split | None]]:
        """Yield each image of `target`, which a file in `directory` declares as `split`, with its effective split."""
        target_names = (*target.parts[len(directory.parts) :], target.stem)
        if split == "val" and target != directory and find_split_in_names(reversed(target_names)) == "test":
            split = "test"  # Trainers require a validation split, so it often points to the test split.
        if target.is_dir():
            for image in self._index.get_images_under(target):
                yield image, merge_splits([split, find_split_in_names(image.parts[len(target.parts) : -1])])
        elif target.suffix.lower() in IMAGE_SUFFIXES:
            yield target, split
        else:
            bases: Sequence[Path] = [target.parent, directory, *list_image_directories(self._index, directory)]
            for image in read_image_list(self._index, target, list(dict.fromkeys(bases))):
                yield image, split


def _list_split_paths(content: Mapping[str, Any], split: Split | None) -> list[str]:
    """Return the paths of `split` in `content`. For None, return the lists of CVAT's subsets that have other names."""
    values = [value for key, value in content.items() if parse_split_name(key) == split and key != "names"]
    paths = (path for value in values for path in (value if isinstance(value, list) else [value]))
    return [path for path in paths if path not in _YAML_NULLS and (split or str(path).endswith(_LIST_SUFFIX))]


def _read_names(file: Path) -> dict[int, str]:
    """Return the class names in `file`, or none if it is the label file of an image such as `labels.jpg`."""
    text = read_text(file) if file.is_file() else ""
    if all(map(is_label_row, split_rows(text))):
        return {}
    return dict(enumerate(map(str.strip, text.strip().splitlines())))
