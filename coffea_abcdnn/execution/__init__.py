"""Files, workers and the user's processor. Only `chunks` calls coffea's Runner."""

from coffea_abcdnn.execution.chunks import Chunk, chunks_of, read_chunk
from coffea_abcdnn.execution.datasets import Dataset, find_datasets
from coffea_abcdnn.execution.files import InputFile, UnreadableFile
from coffea_abcdnn.execution.pool import Pool, open_pool
from coffea_abcdnn.execution.processor import UserProcessor
from coffea_abcdnn.execution.selection import generator_weights

__all__ = [
    "Chunk",
    "Dataset",
    "InputFile",
    "Pool",
    "UnreadableFile",
    "UserProcessor",
    "chunks_of",
    "find_datasets",
    "generator_weights",
    "open_pool",
    "read_chunk",
]
