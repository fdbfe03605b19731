"""Upper bounds on inputs and settings. A larger value raises `UserError` before any work starts."""

MAX_TOKENS = 10_000
# Each step of the edit transducer runs a layer at every source position, so time is quadratic.
MAX_EDIT_SOURCE_TOKENS = 1_000
MAX_AUDIO_SECONDS = 100  # Longer recordings are decoded in segments.
MAX_OUTPUT_TOKENS = 16_000
MAX_EXACT_SEARCH_LENGTH = 1_024  # Exact search keeps a decoder state for each output position.
MAX_VOCABULARY_SIZE = 1_000_000
MAX_BEAM_SIZE = 1_000
MAX_SAMPLES = 1_000_000
MAX_WINDOW_ROWS = 2_000  # Applies to a forecast's history and to its horizon.
MAX_SAMPLE_PATHS = 10_000
MAX_SEEDS = 100
MAX_RUNS = 1_000  # Applies to a sweep and to a cross-validation.
