"""Font selection for plots."""

from seq2seq_jax.tasks.plotting import open_figure


def test_open_figure_logs_one_warning_for_missing_font(monkeypatch, capsys, recwarn):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    with open_figure("plot.png", width=2, height=2) as figure:
        figure.subplots().set_xticks([0, 1], labels=["한", "국"])
    (message,) = capsys.readouterr().err.splitlines()
    assert "install Noto Sans CJK" in message
    assert not recwarn
