"""The readers that a saved run may have, as a tagged union for msgspec."""

from seq2seq_jax.tasks.audio.reader import AudioReader
from seq2seq_jax.tasks.audio.whisper_features import WhisperAudioReader
from seq2seq_jax.tasks.image.readers import ArrayReader, ImageReader, VideoReader

AnyMediaReader = AudioReader | WhisperAudioReader | ImageReader | VideoReader | ArrayReader
