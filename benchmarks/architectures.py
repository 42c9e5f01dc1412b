"""Many architectures, from file to library: python -m benchmarks.architectures [PATTERN]

Each is exported with dynamic sizes, and compared with eager torch at sizes that it never saw.
"""

import argparse
import collections
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from benchmarks import files, zoo
from benchmarks.measure import header, row
from relax_cse.support.isolation import ChildError, isolated

NO_FILE = "no file"  # torch cannot export it, or the file's own runtime fails at those sizes


def trial(name: str, kind: str) -> Iterator[str]:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    architecture = zoo.ARCHITECTURES[name]
    model, seen, unseen = zoo.seeded(architecture), *map(architecture.inputs, (False, True))
    wanted = [each.numpy() for each in zoo.results(model, unseen)]
    inputs = {key: value.numpy() for key, value in unseen.items()}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name + zoo.FORMATS[kind])
        try:
            zoo.export(model, seen, unseen, kind, path)
            is_sound = files.error(files.own_runtime(path, inputs), wanted) < files.TOLERANCE
        except Exception:
            is_sound = False
        if not is_sound:
            yield NO_FILE
            return
        error = files.error(files.library(path, Path(folder))(inputs), wanted)
    yield f"{error:.0e}" if error < files.TOLERANCE else f"wrong by {error:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only names that match")
    parser.add_argument("--formats", nargs="+", choices=zoo.FORMATS, default=[*zoo.FORMATS])
    options = parser.parse_args()
    counts = {kind: collections.Counter[str]() for kind in options.formats}
    header("Architecture", "Family", *options.formats)
    for name in filter(re.compile(options.pattern).search, zoo.ARCHITECTURES):
        cells = []
        for kind in options.formats:
            try:
                (cell,) = isolated(lambda name=name, kind=kind: trial(name, kind), 1800)
            except ChildError as error:
                cell = str(error)[:200]
            counts[kind][cell if cell == NO_FILE else "right" if cell[0].isdigit() else "bad"] += 1
            cells.append(cell)
        row(name, zoo.ARCHITECTURES[name].family, *cells)
    header("Format", "Right", "Wrong or refused", "No sound file")
    for kind, count in counts.items():
        row(kind, count["right"], count["bad"], count[NO_FILE])
    raise SystemExit(any(count["bad"] for count in counts.values()))


if __name__ == "__main__":
    main()
