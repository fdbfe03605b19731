"""Character-level addition of two numbers of up to three digits."""

from seq2seq_jax import DataContext, Experiment, ModelSettings, Settings, Splits, TrainSettings


def compute_sum(expression: str) -> str:
    return str(sum(int(operand) for operand in expression.split("+")))


def sort_operands(expression: str) -> str:
    return "+".join(sorted(expression.split("+")))


def make_data(context: DataContext) -> Splits:
    def sample_operand() -> int:
        # Sample the magnitude first: only 1% of uniform operands would have a single digit.
        upper_bound = context.random.choice([10, 100, 1000, 1000])
        return context.random.randrange(upper_bound)

    def sample_expression() -> str:
        return f"{sample_operand()}+{sample_operand()}"

    return Splits.drawn(
        sample_expression,
        compute_sum,
        train=100_000,
        dev=1_000,
        test=2_000,
        # Addition is commutative, so 12+345 in train must keep 345+12 out of dev and test.
        identity=sort_operands,
    )


def get_experiment() -> Experiment:
    settings = Settings(
        model=ModelSettings(embedding=16, hidden=128, dropout=0.0),
        train=TrainSettings(
            epochs=3,
            batch_size=128,
            learning_rate=0.008,
            label_smoothing=0.0,
            metrics=("exact_match", "symbol_error_rate"),
        ),
    )
    return Experiment(
        settings, data=make_data, summary="add numbers of up to three digits: 535+61 -> 596"
    )
