"""A small sentence embedder that runs on a CPU."""

import os
from pathlib import Path
from typing import Any

from ...edge import UsageError
from ...proto.importing import load
from ..errors import ModelError

MAX_TOKENS = 256  # what the model was trained on


class MiniLM:
    """all-MiniLM-L6-v2 in ONNX. `source` is a Hugging Face repository, or a folder for a device that is offline.

    Either holds `tokenizer.json` and `onnx/model.onnx`.
    """

    def __init__(self, source: str | os.PathLike[str] = "Xenova/all-MiniLM-L6-v2") -> None:
        try:
            onnxruntime, hub, tokenizers = map(load, ("onnxruntime", "huggingface_hub", "tokenizers"))
        except ImportError as error:
            raise UsageError(f"{error.name} is missing: pip install 'flowstate-sync[embeddings]'") from None

        def fetch(name: str) -> str:
            return str(Path(source, name)) if Path(source).is_dir() else str(hub.hf_hub_download(str(source), name))

        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(fetch("tokenizer.json"))
            self._session = onnxruntime.InferenceSession(fetch("onnx/model.onnx"), providers=["CPUExecutionProvider"])
        except Exception as error:  # the three libraries share no narrower base
            raise ModelError(f"cannot load the embedder from {source}: {error}") from error
        self._tokenizer.enable_truncation(MAX_TOKENS)
        self._tokenizer.no_padding()

    def __call__(self, texts: list[str]) -> Any:
        np = load("numpy")
        vectors = []
        for text in texts:  # one at a time: on a CPU, padding a batch costs more than batching saves
            ids = np.array([self._tokenizer.encode(text.encode("utf-8", "replace").decode()).ids], dtype=np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            mean = self._session.run(None, inputs)[0][0].mean(axis=0)
            vectors.append(mean / np.linalg.norm(mean))
        return np.array(vectors)
