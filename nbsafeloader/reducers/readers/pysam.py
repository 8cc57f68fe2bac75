"""Reducers for pysam's readers of alignments, variants, tabix tables and FASTA."""

from __future__ import annotations

import gc
import os
import re
import sys
from typing import Any

from nbsafeloader.base import errors
from nbsafeloader.base.objects import source_index
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for
from nbsafeloader.reducers.readers import reopening
from nbsafeloader.reducers.readers.reopening import ReaderFile

# Format options, such as a filter on the reads, cannot be read back from a file. Only these words
# in the user's source show that some file may have been given them.
_OPTION_WORDS = re.compile("format_options|add_hts_options")


@reducer_for("pysam:AlignmentFile")
def reduce_alignments(file: Any, destination: Destination) -> Reduced:
    source = _source_of(file, destination)
    if _OPTION_WORDS not in destination.scratch:
        texts = source_index.user_texts()
        destination.scratch[_OPTION_WORDS] = any(map(_OPTION_WORDS.search, texts))
    if destination.scratch[_OPTION_WORDS]:
        raise errors.SendProblem("it may have format options, which cannot be read back")
    options = _attributes_of(file, "index_filename", "reference_filename", "threads")
    options.update(mode=file.mode.decode(), check_sq=False)
    return _reduce_hts_file(file, destination, source, options)


@reducer_for("pysam:VariantFile")
def reduce_variants(file: Any, destination: Destination) -> Reduced:
    source = _source_of(file, destination)
    options = _attributes_of(file, "index_filename", "drop_samples", "threads")
    return _reduce_hts_file(file, destination, source, options, list(file.header.samples))


@reducer_for("pysam:TabixFile")
def reduce_table(file: Any, destination: Destination) -> Reduced:
    source = _source_of(file, destination)
    options = {"index": os.fsdecode(file.filename_index), "threads": file.threads}
    for part in gc.get_referents(file):  # these two have no attribute
        if isinstance(part, sys.modules["pysam.libctabix"].Parser):
            options["parser"] = part
        elif type(part) is str:
            options["encoding"] = part
    return _reduce_hts_file(file, destination, source, options)


@reducer_for("pysam:FastaFile")
def reduce_fasta(file: Any, destination: Destination) -> Reduced:
    source = _source_of(file, destination)
    if not os.path.exists(os.path.join(source.folder or "", f"{source.name}.fai")):
        raise errors.SendProblem("the path of its index file is not known")  # pysam would write one
    return reopening.reduce_reader(
        file, destination, source, _describe_fasta, type(file), source.name
    )


def _source_of(file: Any, destination: Destination) -> ReaderFile:
    if file.closed:
        raise errors.closed_handle_problem()
    if getattr(file, "is_write", False):  # a FastaFile only reads
        raise errors.open_writer_problem()
    return ReaderFile.of_open_file(file.filename, destination)


def _attributes_of(file: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(file, name) for name in names}


def _reduce_hts_file(
    file: Any,
    destination: Destination,
    source: ReaderFile,
    options: dict[str, Any],
    samples: list[str] | None = None,
) -> Reduced:
    # A CRAM file cannot seek. If it has been read from, the child's check of its position fails.
    position = None if file.is_cram else file.tell()
    arguments = type(file), source.name, options, samples, position
    return reopening.reduce_reader(file, destination, source, _describe, _open, *arguments)


def _describe(file: Any) -> object:
    # A tabix table has no header but its first lines, and reading those would open it anew.
    header = file.contigs if type(file).__name__ == "TabixFile" else str(file.header)
    has_index = file.has_index() if hasattr(file, "has_index") else None
    return header, has_index, file.tell()


def _describe_fasta(file: Any) -> object:
    return file.references, file.lengths


def _open(
    kind: Any, name: str, options: dict[str, Any], samples: list[str] | None, position: int | None
) -> Any:
    file = kind(name, **options)
    if samples is not None and samples != list(file.header.samples):
        file.subset_samples(samples)
    if position not in (None, file.tell()):
        file.seek(position)
    return file
