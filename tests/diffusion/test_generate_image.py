"""`Model.generate_image`, the kinds of file that it edits, and the `Image` that it gives."""

import io
import signal
import threading

import numpy as np
import pytest
from PIL import Image

import exo_rs
from diffusion import folders
from diffusion.cases import TINY, input_image
from diffusion.pictures import data_url, distance, file_of, input_files, pixels

CASES = TINY["klein"].cases
PROMPT = CASES["generate"].prompt
OPTIONS = {"size": (80, 96), "steps": 4, "seed": 7}
QUICK = {"size": "64x64", "steps": 1, "seed": 1}


@pytest.fixture(scope="module")
def model():
    model = exo_rs.Model.load(folders.folder("klein"), threads=1)
    yield model
    model.close()


def edited(model, image):
    return pixels(model.generate_image("a fox", images=image, **QUICK).data)


def test_a_picture_comes_with_its_facts_its_progress_and_its_previews(model):
    steps, previews = [], []
    image = model.generate_image(
        PROMPT, on_progress=steps.append, on_preview=previews.append, **OPTIONS
    )
    assert distance(pixels(image.data), folders.recorded("klein", "generate")["picture"]) <= 1
    assert (image.size, image.format, image.seed, image.steps) == ((80, 96), "png", 7, 4)
    assert image._repr_png_() == bytes(image) == image.data
    assert image._repr_jpeg_() is image._repr_html_() is None
    assert repr(image) == "<Image 80x96 png, seed 7>"
    assert [it["steps_done"] for it in steps if it["stage"] == "denoising"] == [0, 1, 2, 3, 4]
    assert len({it.data for it in [*previews, image]}) == 4


def test_a_seed_is_drawn_and_gives_the_picture_again(model):
    first, second = (model.generate_image("a fox", size="64x64", steps=1) for _ in range(2))
    assert first.seed != second.seed and first.seed < 2**32
    assert model.generate_image("a fox", **QUICK | {"seed": first.seed}).data == first.data


def test_formats_and_their_compression(model, tmp_path):
    png = model.generate_image(PROMPT, **OPTIONS)
    for format in "jpeg", "webp":
        best, worst = (
            model.generate_image(PROMPT, format=format, compression=it, **OPTIONS)
            for it in (100, 0)
        )
        assert Image.open(io.BytesIO(worst.data)).format == format.upper()
        assert len(worst.data) < 0.8 * len(best.data)
        assert distance(pixels(best.data), pixels(png.data)) <= (5 if format == "jpeg" else 0)
        assert best._repr_png_() is None
        assert best._repr_jpeg_() or best._repr_html_().startswith('<img src="data:image/webp')
    for name, format in {"a.png": "PNG", "b.JPG": "JPEG", "c.webp": "WEBP", "d": "PNG"}.items():
        png.save(tmp_path / name)
        with Image.open(tmp_path / name) as saved:
            assert (saved.format, saved.size) == (format, (80, 96))
    with pytest.raises(exo_rs.InvalidRequestError, match="must end in"):
        png.save(tmp_path / "fox.tiff")
    with pytest.raises(FileNotFoundError, match="absent"):
        png.save(tmp_path / "absent" / "fox.png")


def test_an_input_may_be_given_in_any_form(model, tmp_path):
    case = CASES["edit"]
    first, second = input_files(case)
    (path := tmp_path / "first.png").write_bytes(first)
    options = {"size": (case.width, case.height), "steps": case.steps, "seed": case.seed}
    for images in (
        [path, second],
        (str(path), bytearray(second)),
        [data_url(first), Image.fromarray(input_image(1))],
    ):
        image = model.generate_image(case.prompt, images=images, **options)
        assert distance(pixels(image.data), folders.recorded("klein", "edit")["picture"]) <= 1
    assert distance(edited(model, image), edited(model, image.data)) == 0
    assert model.generate_image("a fox", images=first, steps=1).size == (144, 96)


def test_an_input_is_made_upright_opaque_and_rgb(model):
    rgb = Image.fromarray(input_image(1))
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = file_of(rgb.transpose(Image.Transpose.ROTATE_90), exif=exif)
    holed, on_white = rgb.convert("RGBA"), rgb.copy()
    holed.paste((9, 9, 9, 0), (0, 0, 40, 40))
    on_white.paste("white", (0, 0, 40, 40))
    grey, palette = rgb.convert("L"), rgb.quantize(16)
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for file, same in [
        (turned, rgb),
        (file_of(rgb, "WEBP", lossless=True), rgb),
        (file_of(holed), on_white),
        (file_of(palette), palette),
        (file_of(deep), grey),
    ]:
        expected = edited(model, file_of(same.convert("RGB")))
        assert distance(edited(model, file), expected) == 0
        assert distance(edited(model, Image.open(io.BytesIO(file))), expected) == 0
    assert distance(expected, edited(model, rgb)) > 5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temperature": 1}, "no option named temperature"),
        ({"size": (80,)}, "size: "),
        ({"size": "8x8"}, "between 64 and 4096"),
        ({"steps": -1}, "steps: "),
        ({"format": "gif"}, "format: "),
        ({"negative_prompt": "dark"}, "takes no negative prompt"),
        ({"images": 3}, "not int"),
        ({"images": b""}, "image 0 is not a PNG"),
        ({"images": Image.new("RGB", (2000, 64))}, "at most 16 times"),
    ],
)
def test_a_bad_argument_is_named(model, options, words):
    with pytest.raises(exo_rs.InvalidRequestError, match=words):
        model.generate_image("a fox", **QUICK | options)


def test_ctrl_c_or_a_callbacks_error_stops_the_work(model):
    steps = []

    def interrupt(progress):
        steps.append(progress["steps_done"])
        if progress["steps_done"] == 1:
            arguments = threading.main_thread().ident, signal.SIGINT
            threading.Thread(target=signal.pthread_kill, args=arguments).start()

    endless = {"size": "2048x2048", "steps": 100}
    with pytest.raises(ZeroDivisionError):
        model.generate_image("a fox", on_progress=lambda _: 1 / 0, **endless)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.generate_image("a fox", on_progress=interrupt, size="256x256", steps=100)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert max(steps) < 100
    assert model.generate_image("a fox", **QUICK).size == (64, 64)


def test_an_image_model_does_nothing_else_and_needs_room(model):
    with pytest.raises(exo_rs.InvalidRequestError, match="an image model"):
        model.complete("Hello").read()
    with pytest.raises(exo_rs.InvalidRequestError, match="an image model"):
        model.embed(["Hello"])
    with pytest.raises(exo_rs.UnavailableError, match="not enough memory"):
        exo_rs.Model.load(folders.folder("klein"), memory_budget=1000)
