"""English grapheme-to-phoneme conversion on CMUdict, 30 times the size of the `g2p` lexicons."""

from seq2seq_jax import (
    DataContext,
    DataSettings,
    DecodeSettings,
    Experiment,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
    read_pairs,
)


def make_data(context: DataContext) -> Splits:
    train = read_pairs(context.fetch("cmudict/cmudict-0.7b.train-dev-20-21"), kind="lexicon")
    dev = read_pairs(context.fetch("cmudict/cmudict-0.7b.train-dev-1-21"), kind="lexicon")
    test = read_pairs(context.fetch("cmudict/cmudict-0.7b.test"), kind="lexicon")
    # The published dev split shares 721 words with train. The test split shares none.
    train_words = {pair.source for pair in train}
    disjoint_dev = [pair for pair in dev if pair.source not in train_words]
    return Splits(train=train, dev=disjoint_dev, test=test)


def get_experiment() -> Experiment:
    settings = Settings(
        data=DataSettings(target_tokens="word", lowercase=True, alternatives=True, lexicon=True),
        model=ModelSettings(
            hidden=320, encoder_layers=2, residual=True, input_feeding=False, dropout=0.05
        ),
        # In the G2P literature, WER is 100 - exact_match and PER is symbol_error_rate.
        train=TrainSettings(
            effort=0.6,
            batch_size=192,
            max_buckets=4,
            optimizer="muon",
            weight_decay=0.05,
            eval_every=500,
            metrics=("exact_match", "symbol_error_rate"),
        ),
        decode=DecodeSettings(beam=3),
    )
    return Experiment(
        settings, data=make_data, summary="English spelling to phones: speech -> S P IY CH"
    )
