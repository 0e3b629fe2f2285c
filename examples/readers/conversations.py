"""Read conversations about images."""

import re
from dataclasses import dataclass

from .rows import file_in, naming, read_rows, text_in

ROLES = ("system", "user", "assistant")
IMAGE_MARK = "<image>"
LIKE_IMAGE = re.compile("image|img|photo|picture|file|path", re.IGNORECASE)


@dataclass
class Conversation:
    place: str  # for errors, such as "Line 3 of FILE"
    messages: list  # as a chat template takes them
    images: list  # for each part of the type "image", something that `read_image` takes


def read_conversations(file, encoding=None):
    """Return a sequence of the conversations in a JSON Lines, CSV or Parquet file."""
    if file.suffix.lower() != ".parquet":
        return [conversation_of(*entry, file.parent) for entry in read_rows(file, encoding)]
    if encoding:
        raise ValueError(f"--encoding is for text files, and {file} is none. Leave it out.")
    return ParquetConversations(file)


class ParquetConversations:
    """Such a file holds the images themselves, so its rows stay on disk until they are used."""

    def __init__(self, file):
        from datasets import Dataset

        with naming(file):
            self.file, self.rows = file, Dataset.from_parquet(str(file))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        with naming(place := f"Row {index + 1} of {self.file}"):
            row = self.rows[index]  # which decodes its images
        return conversation_of(place, row, self.file.parent)


def conversation_of(place, row, folder):
    with naming(place):
        images = _listed_images(row)
        if (messages := row.get("messages")) is None:
            messages = _question_and_answer(row, len(images))
        if not isinstance(messages, list):
            raise ValueError("'messages' must be a list, as JSON Lines and Parquet can hold.")
        messages = [_message_of(message) for message in messages]
        if not any(message["role"] == "assistant" for message in messages[1:]):
            raise ValueError("there is nothing to learn. Add an assistant's answer to a message.")
        images = [_image_of(image, folder) for image in _images_in_order(messages, images)]
        return Conversation(place, messages, images)


def _listed_images(row):
    if row.get("image") and row.get("images"):
        raise ValueError("it has both 'image' and 'images'. List them all in 'images'.")
    images = row.get("images") or row.get("image") or []
    alike = [name for name, value in row.items() if value and LIKE_IMAGE.search(name)]
    if alike and not images and row.get("messages") is None:
        raise ValueError(f"{alike[0]!r} would be passed over. Call it 'image', or remove it.")
    return images if isinstance(images, list) else [images]


def _question_and_answer(row, image_count):
    question, answer = text_in(row, "question"), text_in(row, "answer")
    marks = "" if IMAGE_MARK in question else IMAGE_MARK * image_count
    return [{"role": "user", "content": marks + question}, {"role": "assistant", "content": answer}]


def _message_of(message):
    """Return the message with a list of parts as its content."""
    if not isinstance(message, dict) or _filled(message).keys() != {"role", "content"}:
        raise ValueError(f"a message must have just a 'role' and a 'content', unlike {message!r}.")
    role, content = message["role"], message["content"]
    if role not in ROLES:
        raise ValueError(f"the role {role!r} is none of {', '.join(ROLES)}.")
    given = content if isinstance(content, list) else [{"type": "text", "text": content}]
    parts = [part for each in given for part in _parts_of(each)]
    if role == "assistant" and any(part["type"] == "image" for part in parts):
        raise ValueError("an answer has an image, which the model cannot write. Move it.")
    return {"role": role, "content": parts or [{"type": "text", "text": ""}]}


def _parts_of(part):
    match _filled(part) if isinstance(part, dict) else part:
        case {"type": "text", "text": str(text)}:
            for index, piece in enumerate(text.split(IMAGE_MARK)):
                if index:
                    yield {"type": "image"}
                if piece:
                    yield {"type": "text", "text": piece}
        case {"type": "image", **rest}:
            yield {"type": "image", "image": rest.get("image", rest.get("path", rest.get("url")))}
        case _:
            raise ValueError(
                f"{part!r} is neither {{'type': 'text', 'text': ...}} nor {{'type': 'image'}}."
            )


def _filled(values):
    """Tables give every row all keys, with None where it had no value."""
    return {key: value for key, value in values.items() if value is not None}


def _images_in_order(messages, listed):
    """A part that names no image takes the next of the row's list."""
    parts = (part for message in messages for part in message["content"])
    named = [part.pop("image", None) for part in parts if part["type"] == "image"]
    if named.count(None) != len(listed):
        raise ValueError(
            f"it lists {len(listed)} image(s), but its messages have {named.count(None)} place(s) "
            f"for them. Mark each with {IMAGE_MARK} or with a part {{'type': 'image'}}."
        )
    rest = iter(listed)
    return [next(rest) if image is None else image for image in named]


def _image_of(image, folder):
    if isinstance(image, dict):  # as `datasets` stores one
        image = image.get("bytes") or image.get("path")
    return file_in(folder, image.strip()) if isinstance(image, str) else image
