"""The file handling, fonts and style that all Matplotlib plots share."""

import contextlib
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.errors import UserError, require_extra
from seq2seq_jax.log import log

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
PLOT_DPI = 110
DEFAULT_FONT = "DejaVu Sans"  # It ships with Matplotlib.

_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # Dollar signs in user text must not start mathtext.
    "date.converter": "concise",
    "legend.frameon": False,
    "font.family": DEFAULT_FONT,
}


def validate_plot_path(file: PathLike) -> None:
    """Raises `UserError` if Matplotlib is missing or `file` has an unsupported suffix."""
    with require_extra("matplotlib"):
        import matplotlib  # noqa: F401
    if Path(file).suffix.lower() not in PLOT_SUFFIXES:
        raise UserError(f"the plot path {file} must end in {', '.join(PLOT_SUFFIXES)}")


@contextlib.contextmanager
def open_figure(file: PathLike, width: float, height: float) -> Iterator[Figure]:
    """Yields an empty figure, and saves it on exit with fonts that cover its text.

    Args:
        file: The path to write. Its suffix selects the format.
        width: The width in inches.
        height: The height in inches.

    Raises:
        UserError: If `file` has an unsupported suffix or cannot be written.
    """
    validate_plot_path(file)
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    with matplotlib.rc_context(_RC_PARAMS):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure

        labels = figure.findobj(Text)
        font_families = _select_fonts("".join(label.get_text() for label in labels))
        for label in labels:
            label.set_fontfamily(font_families)
        try:
            with warnings.catch_warnings():
                # `_select_fonts` logs one warning instead of Matplotlib's one per glyph.
                warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
                figure.savefig(Path(file).expanduser(), dpi=PLOT_DPI)
        except OSError as error:
            raise UserError(f"cannot write {file}: {error.strerror}") from None


def _select_fonts(text: str) -> list[str]:
    """Returns the default font, followed by installed fonts for the characters that it lacks."""
    from matplotlib import font_manager

    font_families = [DEFAULT_FONT]
    characters = {character for character in text if character.isprintable()}
    missing_characters = _find_missing_glyphs(font_manager.findfont(DEFAULT_FONT), characters)
    if not missing_characters:
        return font_families

    # Scan the system, since Matplotlib's cached font list may lack a recently installed font.
    for font_path in sorted(font_manager.findSystemFonts(), key=_rank_font):
        with contextlib.suppress(OSError, RuntimeError):  # FreeType cannot load every font.
            remaining_characters = _find_missing_glyphs(font_path, missing_characters)
            if remaining_characters != missing_characters:
                font_manager.fontManager.addfont(font_path)
                font_families.append(font_manager.get_font(font_path).family_name)
                missing_characters = remaining_characters
    if missing_characters:
        _warn_about_missing_glyph(min(missing_characters))
    return font_families


def _rank_font(font_path: str) -> tuple[bool, bool, int, str]:
    """Returns a sort key that prefers regular weights, then sans-serif fonts, then short paths."""
    return "Regular" not in font_path, "Sans" not in font_path, len(font_path), font_path


def _find_missing_glyphs(font_path: str, characters: set[str]) -> set[str]:
    from matplotlib import font_manager

    return {
        character
        for character in characters
        if not font_manager.get_font(font_path).get_char_index(ord(character))
    }


def _warn_about_missing_glyph(character: str) -> None:
    if unicodedata.east_asian_width(character) == "W":
        script = "CJK"
        package = "fonts-noto-cjk"
    else:
        script = unicodedata.name(character, "SYMBOLS").split()[0].title()
        package = "fonts-noto-core"
    log.warning(
        f"no installed font has a glyph for {character}, so it is drawn as a box; install "
        f"Noto Sans {script} ({package} on Debian)"
    )
