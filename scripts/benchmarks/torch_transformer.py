"""The PyTorch peer's Transformer: pre-norm, fused projections, SDPA, and a KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workloads import BOS_ID, EOS_ID, LABEL_SMOOTHING, PAD_ID, TransformerShape

MAX_POSITIONS = 1_024
# Testing whether every row has ended waits for the device, so only every few steps do.
END_CHECK_INTERVAL = 8


class KeysAndValues(NamedTuple):
    """Each is shaped (row, head, position, head dimension)."""

    keys: Tensor
    values: Tensor


class Layer(nn.Module):
    """An encoder layer or, if `is_decoder`, a causal layer with cross-attention."""

    def __init__(self, shape: TransformerShape, is_decoder: bool) -> None:
        super().__init__()
        hidden_size = shape.hidden_size
        self.head_count = shape.head_count
        self.dropout = nn.Dropout(shape.dropout)
        self.self_norm = nn.LayerNorm(hidden_size)
        self.query_key_value = nn.Linear(hidden_size, 3 * hidden_size)
        self.self_output = nn.Linear(hidden_size, hidden_size)
        if is_decoder:
            self.cross_norm = nn.LayerNorm(hidden_size)
            self.cross_query = nn.Linear(hidden_size, hidden_size)
            self.cross_key_value = nn.Linear(hidden_size, 2 * hidden_size)
            self.cross_output = nn.Linear(hidden_size, hidden_size)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, shape.feed_forward_size),
            nn.ReLU(),
            nn.Linear(shape.feed_forward_size, hidden_size),
        )

    def project_memory(self, memory: Tensor) -> KeysAndValues:
        return KeysAndValues(*self._split_heads(self.cross_key_value(memory), part_count=2))

    def forward(
        self,
        hidden: Tensor,
        source_mask: Tensor,
        memory: KeysAndValues | None = None,
        cache: KeysAndValues | None = None,
    ) -> Tensor:
        """Returns the layer's output.

        Args:
            hidden: The input, shaped (row, position, hidden).
            source_mask: Shaped (row, 1, 1, source position), and false for padding.
            memory: For a decoder layer, from `project_memory`.
            cache: For one decoding step, the KV cache up to this position, which this writes.
        """
        projection = self.query_key_value(self.self_norm(hidden))
        query, keys, values = self._split_heads(projection, part_count=3)
        if cache is not None:
            cache.keys[:, :, -1:] = keys
            cache.values[:, :, -1:] = values
            context = self._attend(query, cache.keys, cache.values)
        elif memory is not None:
            context = self._attend(query, keys, values, is_causal=True)
        else:
            context = self._attend(query, keys, values, source_mask)
        hidden = hidden + self.dropout(self.self_output(context))

        if memory is not None:
            (query,) = self._split_heads(self.cross_query(self.cross_norm(hidden)), part_count=1)
            context = self._attend(query, memory.keys, memory.values, source_mask)
            hidden = hidden + self.dropout(self.cross_output(context))
        return hidden + self.dropout(self.feed_forward(hidden))

    def _split_heads(self, projection: Tensor, part_count: int) -> list[Tensor]:
        parts = projection.unflatten(-1, (part_count, self.head_count, -1)).unbind(2)
        return [part.transpose(1, 2) for part in parts]

    def _attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        context = functional.scaled_dot_product_attention(
            query, keys, values, attn_mask=mask, is_causal=is_causal
        )
        return context.transpose(1, 2).flatten(2)


class Transformer(nn.Module):
    """An encoder-decoder with sinusoidal positions, and one embedding that is also its output."""

    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        hidden_size = shape.hidden_size
        self.embedding_scale = hidden_size**0.5
        self.embedding = nn.Parameter(
            torch.randn(shape.vocabulary_size, hidden_size) / self.embedding_scale
        )
        frequencies = 10_000 ** -(torch.arange(0, hidden_size, 2) / hidden_size)
        angles = torch.arange(MAX_POSITIONS)[:, None] * frequencies
        self.positions = nn.Buffer(torch.cat([angles.sin(), angles.cos()], dim=1))
        self.dropout = nn.Dropout(shape.dropout)
        self.encoder = nn.ModuleList(Layer(shape, False) for _ in range(shape.layer_count))
        self.decoder = nn.ModuleList(Layer(shape, True) for _ in range(shape.layer_count))
        self.encoder_norm = nn.LayerNorm(hidden_size)
        self.decoder_norm = nn.LayerNorm(hidden_size)
        for module in self.modules():
            if isinstance(module, nn.Linear):  # As fairseq initializes them.
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Returns the mean label-smoothed cross-entropy of `target`, with teacher forcing."""
        source_mask, memories = self._encode(source)
        hidden = self._embed(functional.pad(target[:, :-1], (1, 0), value=BOS_ID))
        for layer, memory in zip(self.decoder, memories, strict=True):
            hidden = layer(hidden, source_mask, memory)
        return functional.cross_entropy(
            self._compute_logits(hidden).flatten(0, 1),
            target.flatten(),
            ignore_index=PAD_ID,
            label_smoothing=LABEL_SMOOTHING,
        )

    def decode_greedily(self, source: Tensor) -> Tensor:
        """Returns each row's tokens. They are `PAD_ID` after its EOS or its maximum length."""
        source_mask, memories = self._encode(source)
        max_lengths = (source != PAD_ID).sum(dim=1, keepdim=True) * 3 // 2 + 10
        step_count = min(int(max_lengths.max()), MAX_POSITIONS)
        row_count, head_count, _, head_size = memories[0].keys.shape
        caches = memories[0].keys.new_zeros(
            len(memories), 2, row_count, head_count, step_count, head_size
        )

        tokens = source.new_full((row_count, 1), BOS_ID)
        has_ended = torch.zeros_like(tokens, dtype=torch.bool)
        outputs = []
        for length in range(1, step_count + 1):
            hidden = self._embed(tokens, start=length - 1)
            for layer, memory, cache in zip(self.decoder, memories, caches, strict=True):
                hidden = layer(hidden, source_mask, memory, KeysAndValues(*cache[..., :length, :]))
            tokens = self._compute_logits(hidden).argmax(dim=-1).masked_fill(has_ended, PAD_ID)
            outputs.append(tokens)
            has_ended |= (tokens == EOS_ID) | (max_lengths <= length)
            if length % END_CHECK_INTERVAL == 0 and has_ended.all():
                break
        return torch.cat(outputs, dim=1)

    def _embed(self, tokens: Tensor, start: int = 0) -> Tensor:
        embeddings = functional.embedding(tokens, self.embedding) * self.embedding_scale
        return self.dropout(embeddings + self.positions[start : start + tokens.shape[1]])

    def _encode(self, source: Tensor) -> tuple[Tensor, list[KeysAndValues]]:
        """Returns the source mask, and the memory of each decoder layer."""
        source_mask = (source != PAD_ID)[:, None, None]
        hidden = self._embed(source)
        for layer in self.encoder:
            hidden = layer(hidden, source_mask)
        hidden = self.encoder_norm(hidden)
        return source_mask, [layer.project_memory(hidden) for layer in self.decoder]

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        return functional.linear(self.decoder_norm(hidden), self.embedding)
