"""List the captioned clips of a folder."""

from dataclasses import dataclass
from pathlib import Path

from .rows import TABLES, file_in, naming, read_rows, text_in


@dataclass(frozen=True)
class Clip:
    place: str  # for errors, such as "Line 3 of FILE"
    file: Path
    caption: str


def read_clips(path, encoding=None):
    """Return the clips that a file of captions lists. `path` is that file, or its folder."""
    file, clips = _captions_in(path) if path.is_dir() else path, []
    for place, row in read_rows(file, encoding):
        with naming(place):
            video = file_in(file.parent, text_in(row, "video", "file_name", "file"))
            clips.append(Clip(place, video, text_in(row, "caption", "text", "prompt")))
    return clips


def _captions_in(folder):
    tables = (file for file in folder.iterdir() if file.suffix.lower() in (*TABLES, ".jsonl"))
    names = sorted(file.name for file in tables if not file.name.startswith("."))
    if len(names) != 1:
        raise ValueError(
            f"{folder} has no .safetensors file, so it needs one CSV or JSON Lines file of "
            f"captions, but it has {names or 'none'}. Pass that file as --data."
        )
    return folder / names[0]
