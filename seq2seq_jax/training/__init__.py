"""Training. Start with `train_step.py` (one optimizer update) and `trainer.py` (the loop).

Those two import no task. `api.py`, `spec.py` and `job.py` turn the arguments of `train` into a
`Trainer` for each seed, with a loss function from `losses.py`.
"""
