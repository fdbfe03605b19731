"""The PyTorch side of the train step benchmark: our attention LSTM, a Transformer, or T5."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import workloads
from benchmarks.interleaving import serve_step_timings
from benchmarks.peers import T5_NAME
from benchmarks.torch_transformer import Transformer
from benchmarks.workloads import BOS_ID, LEARNING_RATES, PAD_ID, Batches, TransformerStepShape

# Updates the model on a source and a target batch, and returns the loss.
type StepFn = Callable[[Tensor, Tensor], Tensor]

GRAPH_WARMUP_STEPS = 3


class AttentionLSTM(nn.Module):
    """Luong's general attention with input feeding. Keys and logits are outside the loop."""

    def __init__(self, vocabulary_size: int, embedding_size: int, hidden_size: int) -> None:
        super().__init__()
        self.source_embedding = nn.Embedding(vocabulary_size, embedding_size)
        self.target_embedding = nn.Embedding(vocabulary_size, embedding_size)
        self.encoder = nn.LSTM(
            embedding_size, hidden_size // 2, bidirectional=True, batch_first=True
        )
        self.cell = nn.LSTMCell(embedding_size + hidden_size, hidden_size)
        self.key = nn.Linear(hidden_size, hidden_size, bias=False)
        self.combine = nn.Linear(2 * hidden_size, hidden_size)
        self.output = nn.Linear(hidden_size, vocabulary_size)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Returns the mean cross-entropy of `target`, with teacher forcing."""
        memory, _ = self.encoder(self.source_embedding(source))
        keys = self.key(memory)
        is_padding = source == PAD_ID
        shifted_target = nn.functional.pad(target[:, :-1], (1, 0), value=BOS_ID)
        decoder_inputs = self.target_embedding(shifted_target)

        hidden = cell_state = attentional = decoder_inputs.new_zeros(len(source), memory.shape[-1])
        features = []
        for step_input in decoder_inputs.unbind(1):
            cell_input = torch.cat([step_input, attentional], dim=1)
            hidden, cell_state = self.cell(cell_input, (hidden, cell_state))
            scores = torch.bmm(keys, hidden[:, :, None])[..., 0].masked_fill(is_padding, -torch.inf)
            context = torch.bmm(scores.softmax(dim=-1)[:, None], memory)[:, 0]
            attentional = self.combine(torch.cat([hidden, context], dim=1)).tanh()
            features.append(attentional)
        logits = self.output(torch.stack(features, dim=1))
        return nn.functional.cross_entropy(
            logits.flatten(0, 1), target.flatten(), ignore_index=PAD_ID
        )

    def load_flax_params(self, params: Mapping[str, np.ndarray]) -> None:
        """Flax's kernels are transposed, and our cells have one bias where PyTorch's have two."""

        def assign(parameter: Tensor, *paths: str) -> None:
            value = np.concatenate([params[path] for path in paths])
            is_kernel = paths[0].endswith("kernel")
            parameter.data.copy_(torch.from_numpy(value.T if is_kernel else value))

        def assign_cell(module: nn.Module, suffix: str, path: str, *extra_inputs: str) -> None:
            assign(getattr(module, f"weight_ih{suffix}"), f"{path}/input/kernel", *extra_inputs)
            assign(getattr(module, f"weight_hh{suffix}"), f"{path}/recurrent/kernel")
            assign(getattr(module, f"bias_ih{suffix}"), f"{path}/input/bias")
            getattr(module, f"bias_hh{suffix}").requires_grad_(False).zero_()

        assign(self.source_embedding.weight, "frontend/embedding/embedding")
        assign(self.target_embedding.weight, "head/embedding/embedding")
        assign(self.key.weight, "decoder/attention/key/kernel")
        for layer, path in ((self.combine, "decoder/combine"), (self.output, "head/output")):
            assign(layer.weight, f"{path}/kernel")
            assign(layer.bias, f"{path}/bias")
        assign_cell(self.encoder, "_l0", "encoder/forward_0")
        assign_cell(self.encoder, "_l0_reverse", "encoder/backward_0")
        assign_cell(self.cell, "", "decoder/cells_0", "decoder/feed/kernel")


class PretrainedT5(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.t5 = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5_NAME, dropout_rate=0.0)
        self.t5.train()

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        return self.t5(source, source != PAD_ID, labels=target, use_cache=False).loss


def configure_device() -> str:
    """Returns the device to run on, with the floating-point behavior that XLA has there."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_flush_denormal(True)  # Otherwise tiny gradients are slow on a CPU.
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    return device


def get_device_name() -> str:
    return str(torch.cuda.get_device_name()) if torch.cuda.is_available() else "cpu"


def create_train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, precision: str, is_captured: bool = False
) -> StepFn:
    """Returns a step with gradient clipping. `is_captured` says that a CUDA graph will hold it."""
    parameters = optimizer.param_groups[0]["params"]

    def train_step(source: Tensor, target: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(
            source.device.type,
            torch.bfloat16,
            enabled=precision == "bfloat16",
            cache_enabled=not is_captured,
        ):
            loss = model(source, target)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, max_norm=1.0, foreach=True)
        optimizer.step()
        return loss.detach().clone()  # torch.compile's CUDA graphs overwrite their outputs.

    return train_step


def capture_graph(
    train_step: StepFn, optimizer: torch.optim.Optimizer, source: Tensor, target: Tensor
) -> StepFn:
    """Returns `train_step` as one CUDA graph, for batches shaped like `source` and `target`."""
    parameters = optimizer.param_groups[0]["params"]
    initial_values = [parameter.detach().clone() for parameter in parameters]
    graph_source = source.clone()
    graph_target = target.clone()

    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(GRAPH_WARMUP_STEPS):
            train_step(graph_source, graph_target)
    optimizer.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        graph_loss = train_step(graph_source, graph_target)

    # Undo the warmup in place, so that the first losses are comparable.
    for parameter, initial_value in zip(parameters, initial_values, strict=True):
        parameter.detach().copy_(initial_value)
        for state in optimizer.state[parameter].values():
            state.zero_()

    def replay_step(source: Tensor, target: Tensor) -> Tensor:
        graph_source.copy_(source)
        graph_target.copy_(target)
        graph.replay()
        return graph_loss.clone()

    return replay_step


def create_workload(name: str, sizes: list[tuple[str, str]]) -> tuple[nn.Module, Batches, float]:
    """Returns the model, its batches and its learning rate."""
    if name == "t5":
        # The checkpoint has three special tokens before its vocabulary, and we have four.
        batches = Batches(*(tokens - 1 for tokens in workloads.create_t5_batches()))
        return PretrainedT5(), batches, LEARNING_RATES[name]
    if name == "transformer":
        shape = workloads.resize_shape(TransformerStepShape(), sizes)
        return Transformer(shape), workloads.create_transformer_batches(shape), LEARNING_RATES[name]
    lstm_shape = workloads.resize_shape(workloads.LSTM_SHAPES[name], sizes)
    model = AttentionLSTM(
        lstm_shape.vocabulary_size, lstm_shape.embedding_size, lstm_shape.hidden_size
    )
    model.load_flax_params(workloads.create_lstm_params(lstm_shape))
    return model, workloads.create_lstm_batches(lstm_shape), LEARNING_RATES["lstm"]


def main() -> None:
    parser = workloads.create_step_parser(__doc__)
    parser.add_argument("--compile", metavar="MODE", help="such as default or reduce-overhead")
    parser.add_argument("--graph", action="store_true", help="captures the step as a CUDA graph")
    arguments = parser.parse_args()
    device = configure_device()
    if arguments.graph and device != "cuda":
        parser.error("--graph requires a GPU")

    model, batches, learning_rate = create_workload(arguments.workload, arguments.size)
    model.to(device)
    if arguments.compile:
        model.compile(mode=arguments.compile)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, learning_rate, fused=True, capturable=arguments.graph)
    sources, targets = (torch.from_numpy(tokens).long().to(device) for tokens in batches)
    train_step = create_train_step(model, optimizer, arguments.precision, arguments.graph)
    if arguments.graph:
        train_step = capture_graph(train_step, optimizer, sources[0], targets[0])

    def run_steps() -> list[float]:
        # Reading the losses only afterwards lets a GPU run the steps without waiting.
        losses = [train_step(*batch) for batch in zip(sources, targets, strict=True)]
        return list(torch.stack(losses).tolist())

    serve_step_timings(run_steps, device=get_device_name())


if __name__ == "__main__":
    main()
