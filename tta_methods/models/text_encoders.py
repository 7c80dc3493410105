"""One interface to the text towers of `transformers` and `open_clip`."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.errors import InputError

MAX_TOKENS_PER_PASS = 8192


class TokenizedPrompts(nn.Module):
    """Prompts in batches of equal token count, so that a causal encoder processes no padding.

    Args:
        token_ids: The token ids of each prompt, ordered by class.
        prompt_counts: The number of prompts of each class.
    """

    class_indices: Tensor

    def __init__(self, token_ids: Sequence[list[int]], prompt_counts: Sequence[int]) -> None:
        super().__init__()
        indices_by_length = defaultdict(list)
        for index, ids in enumerate(token_ids):
            indices_by_length[len(ids)].append(index)
        batches = [
            batch
            for length, indices in indices_by_length.items()
            for batch in torch.tensor(indices).split(MAX_TOKENS_PER_PASS // length)
        ]
        self.batch_count = len(batches)
        for number, batch in enumerate(batches):
            tokens = torch.tensor([token_ids[index] for index in batch.tolist()])
            self.register_buffer(f"batch{number}", tokens, persistent=False)
        self.num_classes = len(prompt_counts)
        class_indices = torch.repeat_interleave(torch.tensor(prompt_counts))[torch.cat(batches)]
        self.register_buffer("class_indices", class_indices, persistent=False)

    def get_batches(self) -> list[Tensor]:
        """Return the token ids, as tensors of shape `(prompt_count, length)`."""
        return [self.get_buffer(f"batch{number}") for number in range(self.batch_count)]


class TextEncoder(nn.Module, ABC):
    """Base class of the text towers. `forward` maps token ids, shape `(N, length)`, to `(N, D)`."""

    @property
    @abstractmethod
    def token_embedding(self) -> nn.Module:
        """The layer that maps token ids to vectors."""

    @abstractmethod
    def tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each of `texts`, without padding if the encoder is causal.

        Raises:
            InputError: If a text exceeds the context length.
        """

    def tokenize_prompts(self, prompts: Sequence[Sequence[str]]) -> TokenizedPrompts:
        """Return the tokens of `prompts`, which has the sentences of each class."""
        texts = [text for sentences in prompts for text in sentences]
        return TokenizedPrompts(self.tokenize_texts(texts), list(map(len, prompts)))

    def embed_classes(self, prompts: TokenizedPrompts) -> Tensor:
        """Return the normalized mean of each class's normalized `prompts`, shape `(num_classes, D)`."""
        embeddings = F.normalize(torch.cat([self(tokens) for tokens in prompts.get_batches()]).float())
        sums = embeddings.new_zeros(prompts.num_classes, embeddings.shape[1])
        # Unlike `index_add`, it adds in a fixed order on a GPU.
        return F.normalize(sums.index_put((prompts.class_indices,), embeddings, accumulate=True))


class TransformersTextEncoder(TextEncoder):
    """The text tower of `model`, a `CLIPModel` or `SiglipModel`, with its `tokenizer`."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.text_model = model.text_model
        self.projection = getattr(model, "text_projection", nn.Identity())
        self.is_causal = model.config.model_type == "clip"  # SigLIP pools the last padding token
        self.context_length = model.config.text_config.max_position_embeddings
        self.tokenizer = tokenizer

    @property
    def token_embedding(self) -> nn.Module:
        return self.text_model.embeddings.token_embedding

    def tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        padding = {} if self.is_causal else {"padding": "max_length", "max_length": self.context_length}
        token_ids = self.tokenizer(texts, verbose=False, **padding)["input_ids"]
        _validate_lengths(texts, [len(ids) > self.context_length for ids in token_ids], self.context_length)
        return token_ids

    def forward(self, tokens: Tensor) -> Tensor:
        return self.projection(self.text_model(input_ids=tokens).pooler_output)


class OpenClipTextEncoder(TextEncoder):
    """The text tower of `model`, an `open_clip` model without its image tower, with its `tokenizer`."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model = model
        self.tokenizer = tokenizer
        has_causal_mask = getattr(model, "attn_mask", None) is not None
        self.is_causal = has_causal_mask and model.text_pool_type == "argmax"

    @property
    def token_embedding(self) -> nn.Module:
        return next(module for module in self.model.modules() if isinstance(module, nn.Embedding))

    def tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        # The tokenizer truncates silently, which a longer context reveals.
        tokens = self.tokenizer(texts)
        length = tokens.shape[1]
        is_truncated = (self.tokenizer(texts, context_length=length + 1)[:, :length] != tokens).any(1)
        _validate_lengths(texts, is_truncated.tolist(), length)
        if not self.is_causal:
            return tokens.tolist()
        return [ids[: ids.index(max(ids)) + 1] for ids in tokens.tolist()]  # the end token has the largest id

    def forward(self, tokens: Tensor) -> Tensor:
        model, length = self.model, tokens.shape[1]
        if not self.is_causal:
            return model.encode_text(tokens)
        shortened = {
            "positional_embedding": model.positional_embedding[:length],
            "attn_mask": model.attn_mask[:length, :length],
        }
        return torch.func.functional_call(model, shortened, kwargs={"text": tokens})[1]


def _validate_lengths(texts: Sequence[str], is_too_long: Sequence[bool], context_length: int) -> None:
    for text, exceeds_context in zip(texts, is_too_long, strict=True):
        if exceeds_context:
            raise InputError(
                f"The prompt {text[:80]!r}... exceeds the context length of {context_length} tokens."
            )
