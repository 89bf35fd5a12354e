"""Gives Dynamo's frontend a tokenizer that spells each token as its id.

The frontend decodes every reply as it comes, though a job reads only the ids. In 1.4.2 that panics when new tokens
change the text before them, as the last bytes of a character do. Such a reply would be drawn again, or fail the job.
"""

from __future__ import annotations

from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig

_FILE = "tokenizer.json"


def with_numbered_tokens(model: Path, view: Path) -> Path:
    """Fills `view` with links to the model's other files. The frontend takes its own from the workers' `--model`."""
    view.mkdir()
    for path in model.iterdir():
        if path.name != _FILE:
            (view / path.name).symlink_to(path.resolve())
    size = AutoConfig.from_pretrained(model).get_text_config().vocab_size
    Tokenizer(WordLevel({str(token): token for token in range(size)}, unk_token="0")).save(str(view / _FILE))
    return view
