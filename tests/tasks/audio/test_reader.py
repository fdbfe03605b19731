"""Log-mel features, pause shortening, speed perturbation and splitting at pauses."""

import tracemalloc

import kaldi_native_fbank
import numpy as np
import pytest
import soundfile

from seq2seq_jax.tasks.audio.pauses import MARGIN_FRAMES
from seq2seq_jax.tasks.audio.reader import AudioReader, compute_log_mel
from tests.support import assert_close
from tests.tasks.audio.support import SAMPLE_RATE, write_tone_words
from tests.tasks.media.support import generate_chirp, generate_tone

READER = AudioReader(SAMPLE_RATE, mel_count=20)
CHIRP = generate_chirp(SAMPLE_RATE)


def compute_features(waveform, subtype="FLOAT"):
    """Saves `waveform` as a.wav, and returns its features."""
    soundfile.write("a.wav", waveform, SAMPLE_RATE, subtype)
    return READER.load_features("a.wav")


@pytest.mark.parametrize(("sample_rate", "mel_count"), [(8_000, 40), (16_000, 80), (22_050, 23)])
def test_log_mel_matches_kaldi(sample_rate, mel_count):
    noise = np.random.RandomState(0).randn(sample_rate // 2)
    waveform = generate_chirp(sample_rate) + 0.05 * noise + 0.1
    options = kaldi_native_fbank.FbankOptions()
    options.mel_opts.num_bins = mel_count
    options.frame_opts.samp_freq = sample_rate
    options.frame_opts.dither = 0
    options.frame_opts.preemph_coeff = 0
    options.frame_opts.window_type = "hanning"
    kaldi = kaldi_native_fbank.OnlineFbank(options)
    kaldi.accept_waveform(sample_rate, waveform.tolist())
    expected = np.stack([kaldi.get_frame(index) for index in range(kaldi.num_frames_ready)])
    assert_close(compute_log_mel(waveform, sample_rate, mel_count), expected, 1e-3)


@pytest.mark.parametrize(
    ("file_name", "sample_rate", "subtype", "channel_gains"),
    [
        ("b.flac", 8_000, "PCM_16", [1]),
        ("B.WAV", 44_100, "PCM_24", [1, 1]),
        ("b.wav", 16_000, "FLOAT", [0, 0.01]),
        ("b.flac", 48_000, "PCM_24", [2, 0.5]),
        ("opposite.wav", 8_000, "PCM_24", [1, -1]),
        ("opposite.wav", 8_000, "PCM_24", [0.5, -1, 0.5]),
    ],
)
def test_features_are_invariant_to_rate_channels_format_and_gain(
    file_name, sample_rate, subtype, channel_gains
):
    expected = compute_features(CHIRP, "PCM_16")
    channels = np.outer(generate_chirp(sample_rate), channel_gains)
    soundfile.write(file_name, channels, sample_rate, subtype)
    # Resampling rings in the first and the last frame.
    assert_close(READER.load_features(file_name)[1:-1], expected[1:-1], 0.02)


@pytest.mark.parametrize("noise_level", [0, 0.01])
def test_features_are_invariant_to_pause_length(noise_level):
    def compute_with_pauses(pause_samples):
        pause = np.zeros(pause_samples)
        waveform = np.concatenate([pause, CHIRP, pause, CHIRP / 4, pause])
        periodic_noise = np.resize(np.random.RandomState(0).randn(80), len(waveform))
        return compute_features(waveform + noise_level * periodic_noise, "PCM_16")

    features = compute_with_pauses(2_400)
    assert_close(features, compute_with_pauses(24_000))
    # Both chirps are kept whole, with their margins.
    assert 2 * (50 + 2 * MARGIN_FRAMES) <= len(features) <= 2 * (53 + 2 * MARGIN_FRAMES)


def test_fit_uses_median_sample_rate_up_to_16_khz():
    for sample_rate in (8_000, 11_025, 48_000):
        soundfile.write(f"{sample_rate}.wav", generate_chirp(sample_rate), sample_rate)
    assert AudioReader.fit(["8000.wav", "11025.wav", "48000.wav"], None, 40).sample_rate == 11_025
    assert AudioReader.fit(["48000.wav"], None, 40).sample_rate == 16_000


def test_fit_uses_rate_at_which_opus_was_encoded():
    soundfile.write("a.opus", CHIRP, 8_000, "OPUS", format="OGG")
    assert AudioReader.fit(["a.opus"], None, 40).sample_rate == 8_000


@pytest.mark.parametrize("waveform", [np.zeros(800), [0.5]], ids=["silence", "one sample"])
def test_degenerate_audio_has_zero_features(waveform):
    features = compute_features(waveform, "PCM_16")
    assert len(features)
    assert not features.any()


@pytest.mark.parametrize(("frequency", "expected_band"), [(300, 3), (3_000, 17)])
def test_steady_tone_keeps_its_pitch(frequency, expected_band):
    # Of 20 bands between 32 and 2,146 mels, these are nearest to 402 and 1,876 mels.
    soundfile.write("a.wav", generate_tone(frequency, 2_000, SAMPLE_RATE), SAMPLE_RATE)
    features = AudioReader.fit(["a.wav"], None, 20).load_features("a.wav")
    assert set(features.argmax(axis=1)) == {expected_band}


@pytest.mark.parametrize("pause_samples", [0, 8_000])
def test_faint_speech_after_loud_sound_is_kept(pause_samples):
    faint_chirp = CHIRP / 3_000
    waveform = np.concatenate([CHIRP, np.zeros(pause_samples), faint_chirp, faint_chirp])
    features = compute_features(waveform)
    assert 148 <= len(features) <= 153 + 2 * MARGIN_FRAMES
    last_chirp_bands = features[-44:-4].argmax(axis=1)
    assert np.corrcoef(np.arange(40), last_chirp_bands)[0, 1] > 0.9


@pytest.mark.parametrize("hum_level", [0, 0.003])
@pytest.mark.parametrize("sound_level", [3e-4, 1e-3])
def test_quiet_sound_beside_bang_is_kept_above_floor(sound_level, hum_level):
    rng = np.random.RandomState(0)
    waveform = 1e-4 * rng.randn(32_000) + hum_level * generate_tone(100, 32_000, SAMPLE_RATE)
    waveform[:4_000] += rng.randn(4_000)
    waveform[16_000:20_000] += sound_level * rng.randn(4_000)  # 10 or 20 dB above the noise.
    upper_bands = compute_features(waveform)[:, 5:].mean(axis=1)
    kept_frames = np.round(100 * READER.compute_frame_times("a.wav")).astype(int).tolist()
    assert set(range(200, 248)) <= set(kept_frames)
    assert not set(range(70, 180)) & set(kept_frames)
    assert upper_bands[kept_frames.index(225)] > upper_bands[kept_frames.index(195)] + 0.5


def test_quiet_sound_does_not_shift_features_of_loud_sound():
    rng = np.random.RandomState(0)
    waveform = np.concatenate([CHIRP, np.zeros(12_000)]) + 1e-4 * rng.randn(16_000)
    without_breath = compute_features(waveform)
    waveform[10_000:11_000] += 4e-4 * rng.randn(1_000)
    with_breath = compute_features(waveform)
    assert len(with_breath) > len(without_breath) + 12
    assert_close(with_breath[: len(without_breath)], without_breath, 0.01)


def test_loud_hum_does_not_floor_quiet_sound():
    waveform = generate_tone(200, 12_000, SAMPLE_RATE) / 2
    waveform[4_000:8_000] += 1e-3 * np.random.RandomState(0).randn(4_000)  # 51 dB below the hum.
    upper_bands = compute_features(waveform)[:, 10:]
    assert upper_bands[55:95].mean() > upper_bands[:45].mean() + 1


@pytest.mark.slow
def test_speed_perturbation_changes_tempo_and_pitch():
    write_tone_words("a.wav", "a", pauses=[0.9])
    assert len(READER.read_waveform("a.wav")) == 8_800
    fast_waveform = READER.copy_with_speed(1.1).read_waveform("a.wav")
    assert len(fast_waveform) == 8_000
    assert abs(np.fft.rfft(fast_waveform)).argmax() == 440


@pytest.mark.slow
def test_split_at_pauses_memory_is_independent_of_duration():
    def measure_peak_bytes(minutes):
        write_tone_words("a.wav", "ab" * 30 * minutes, pauses=[0.9] * 60 * minutes)
        tracemalloc.start()
        chunks = list(AudioReader(SAMPLE_RATE, 8).split_at_pauses("a.wav", max_seconds=5))
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(chunks) >= 12 * minutes
        return peak_bytes

    assert measure_peak_bytes(minutes=1) > 0.9 * measure_peak_bytes(minutes=6)


@pytest.mark.slow
@pytest.mark.parametrize(("fragment", "start", "end"), [("", 0, 21.1), ("#t=2.5,9", 2.5, 9)])
def test_split_at_pauses_covers_recording_and_avoids_words_under_hum(fragment, start, end):
    word_starts = write_tone_words("a.wav", "ab" * 35, pauses=[0.2] * 70)
    waveform, _ = soundfile.read("a.wav")
    hum = generate_tone(50, len(waveform), SAMPLE_RATE)
    soundfile.write("a.wav", waveform / 50 + hum / 2, SAMPLE_RATE)
    chunks = AudioReader(SAMPLE_RATE, 8).split_at_pauses(f"a.wav{fragment}", max_seconds=2)
    starts, ends = np.array(list(chunks)).T
    assert (starts[0], ends[-1]) == pytest.approx((start, end))
    assert (starts[1:] == ends[:-1]).all()
    assert (ends - starts).max() <= 2
    offsets_into_words = starts[1:, None] - word_starts
    assert not ((offsets_into_words > 0) & (offsets_into_words < 0.1)).any()
