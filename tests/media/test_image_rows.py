"""Images as people really save them, and the tables and folders that list them. No model runs here."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny_images
from PIL import Image

from jax_headgate._media import make_media_study
from jax_headgate._media.decoding_images import decode_image
from jax_headgate._media.images import _find_label
from jax_headgate._networks.description import ModelDescription
from jax_headgate._prompts.request import Question, ReadOptions

PIXELS = tiny_images.picture(0, (6, 9))
GREY = PIXELS[..., 0]
IN_GREY = np.stack([GREY] * 3, -1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_images.everything(tmp_path_factory.mktemp("images"))


@pytest.fixture
def read(folder):
    def study(source, **reading):
        return make_media_study(
            ModelDescription(folder / "vit"), source, Question.checked(), ReadOptions(**reading), None
        )[0]

    return study


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(orientation, stored_pixels):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(Image.fromarray(np.ascontiguousarray(stored_pixels)), exif=exif)


def with_palette(**options):
    image = Image.frombytes("P", (9, 6), bytes(range(54)))
    image.putpalette(PIXELS.tobytes())
    return saved(image, **options)


def white_at_first(pixels):
    pixels = pixels.copy()
    pixels[0, 0] = 255
    return pixels


ALPHA = 255 - white_at_first(np.zeros_like(GREY))
SAME_PICTURES = {
    "turned right": (turned(6, np.rot90(PIXELS)), PIXELS),
    "turned left": (turned(8, np.rot90(PIXELS, -1)), PIXELS),
    "mirrored": (turned(2, PIXELS[:, ::-1]), PIXELS),
    "grey": (saved(Image.fromarray(GREY)), IN_GREY),
    "16 bits": (saved(Image.fromarray(GREY.astype(np.uint16) * 257)), IN_GREY),
    "16-bit TIFF": (saved(Image.fromarray(GREY.astype(np.uint16) * 257), "TIFF"), IN_GREY),
    "palette": (with_palette(), PIXELS),
    "transparent palette": (with_palette(transparency=0), white_at_first(PIXELS)),
    "transparent": (saved(Image.fromarray(np.dstack([PIXELS, ALPHA]))), white_at_first(PIXELS)),
    "transparent grey": (saved(Image.fromarray(np.dstack([GREY, ALPHA]))), white_at_first(IN_GREY)),
    "CMYK": (saved(Image.frombytes("CMYK", (9, 6), np.dstack([255 - PIXELS, 0 * GREY]).tobytes()), "TIFF"), PIXELS),
    "opened": (Image.open(io.BytesIO(turned(3, PIXELS[::-1, ::-1]))), PIXELS),
    "floats": (PIXELS / 255, PIXELS),
    "channels first": (PIXELS.transpose(2, 0, 1), PIXELS),
    "lists": (PIXELS.tolist(), PIXELS),
    "one channel": (GREY[..., None], IN_GREY),
}


@pytest.mark.parametrize("kind", SAME_PICTURES)
def test_an_image_is_read_as_it_is_shown(kind):
    given, shown = SAME_PICTURES[kind]
    np.testing.assert_array_equal(decode_image(given), shown)


BAD_IMAGES = {
    "is not an image": b"<html>Not found</html>",
    "damaged": saved(Image.fromarray(tiny_images.picture(0, (64, 64))), "JPEG")[:900],
    "has 2 frames": saved(Image.fromarray(PIXELS), "GIF", save_all=True, append_images=[Image.fromarray(GREY)]),
    "32 bits": saved(Image.fromarray(GREY.astype(np.float32)), "TIFF"),
    "would be black": GREY.astype(np.uint16),
    "before any normalisation": PIXELS / 128 - 1,
    "from nan": np.full((4, 4), np.nan),
    "1, 3 or 4 channels": np.zeros((5, 5, 5), np.uint8),
    "must be a path": 7,
    "there is no file": "missing.png",
}


@pytest.mark.parametrize("cause", BAD_IMAGES)
def test_a_bad_image_is_refused_by_row_or_skipped(read, cause):
    rows = [{"image": image, "answer": 0} for image in (PIXELS, BAD_IMAGES[cause], GREY)]
    with pytest.raises(ValueError, match=f"^row 2: .*{cause}"):
        read(rows)
    study = read(rows, skip_bad_rows=True)
    assert study.row_numbers == (1, 3) and study.settings["skipped_rows"][0]["row"] == 2
    np.testing.assert_array_equal(study.inputs, read(rows[::2]).inputs)


def test_an_image_that_would_fill_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 40)
    with pytest.raises(ValueError, match="more than 40 pixels"):
        decode_image(saved(Image.fromarray(PIXELS)))


@pytest.mark.parametrize(
    ("answer", "label"), [("tabby, tabby cat", 0), (" Tabby_Cat", 0), ("fire truck", 2), ("3", 3), (1.0, 1)]
)
def test_a_label_is_named_or_numbered(read, answer, label):
    assert read([{"image": PIXELS, "answer": answer}]).examples[0].answers == ((label,),)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [("crane", "labels 1 .* and 3"), ("cat", "include 'tabby, tabby cat'$"), (4, "not one of"), (True, "bool")],
)
def test_a_doubtful_label_is_refused(read, answer, cause):
    with pytest.raises(ValueError, match=f"row 1: .*{cause}"):
        read([{"image": PIXELS, "answer": answer}])


@pytest.mark.parametrize("labels", [["1.0", "2.0"], ["-1", "+2"], ["0.5", "1.5"], ["2, two", "3, three"], ["2", "3"]])
def test_a_number_is_no_index_among_labels_that_are_numbers(labels):
    assert _find_label(labels[1], labels) == 1
    with pytest.raises(ValueError, match="not one of the model's 2 labels"):
        _find_label(1, labels)


def test_tables_and_folders_give_the_same_examples(read, folder, tmp_path):
    paths, answers = ["fire_truck/a.PNG", "tabby/b.png"], ["fire truck", "tabby"]
    for number, path in enumerate(paths):
        (tmp_path / path).parent.mkdir()
        shutil.copy(folder / f"{number}.png", tmp_path / path)
    (tmp_path / "tabby/._b.png").write_bytes(b"a file manager's notes")
    frame = pd.DataFrame({"Image": paths, "answer": answers})
    frame.to_csv(tmp_path / "rows.csv", sep=";", encoding="utf-8-sig")
    frame.to_excel(tmp_path / "rows.xlsx")
    (tmp_path / "rows.json").write_text(json.dumps([{}, *frame.to_dict("records")]))
    embedded = [{"bytes": (tmp_path / path).read_bytes(), "path": path} for path in paths]
    pd.DataFrame({"img": embedded, "label": [2, 0]}).to_parquet(tmp_path / "hub.parquet")

    wanted = read([{"image": folder / f"{number}.png", "answer": label} for number, label in enumerate([2, 0])])
    studies = [read(tmp_path / name) for name in ("", "rows.csv", "rows.xlsx", "rows.json")]
    studies.append(read(tmp_path / "hub.parquet", columns={"image": "img", "answer": "label"}))
    for study in studies:
        assert study.identity() == wanted.identity()
        assert [(each.number, each.label) for each in study.examples] == list(enumerate(paths, 1))

    frame.rename(columns={"Image": "file"}).to_csv(tmp_path / "other.csv", index=False)
    with pytest.raises(ValueError, match="no 'image' column among 'file', 'answer'"):
        read(tmp_path / "other.csv")
    assert read(tmp_path / "other.csv", columns={"image": "file"}).identity() == wanted.identity()


def test_columns_are_refused_where_no_table_could_have_them(read, folder, tmp_path):
    (tmp_path / "tabby").mkdir()
    shutil.copy(folder / "0.png", tmp_path / "tabby")
    for source in (tmp_path, tmp_path / "tabby/0.png"):
        with pytest.raises(ValueError, match=r"maps answer to 'label', but .* is no table"):
            read(source, columns={"answer": "label"})

    # The mapping may be meant for a table beside the folder.
    table = [{"file": folder / "1.png", "label": 2}]
    model, reading = ModelDescription(folder / "vit"), ReadOptions({"image": "file", "answer": "label"})
    study, _ = make_media_study(model, tmp_path, Question.checked(), reading, None, test=table)
    assert [example.answers for example in study.examples] == [((0,),), ((2,),)]


def test_a_column_that_looks_like_wrong_answers_is_not_ignored(read, folder):
    rows = [{"image": folder / "0.png", "answer": 0, "wrong_label": 2, "corruption": "fog"}]
    with pytest.raises(ValueError, match="'wrong_label' looks like 'wrong_answer'"):
        read(rows)
    assert read(rows, columns={"wrong_answer": "wrong_label"}).examples[0].wrong_answers == ((2,),)
    assert read(rows, columns={"wrong_answer": ""}).examples[0].wrong_answers == ()


def test_a_label_that_json_holds_as_a_float_is_read(read, folder, tmp_path):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([{"image": str(folder / "0.png"), "answer": 2.0}]))
    assert read(path).examples[0].answers == ((2,),)
    assert read(path, labels={2: "tabby"}).examples[0].answers == ((0,),)


def test_a_text_file_may_list_one_path_on_each_line(folder, tmp_path):
    paths = [str(folder / f"{number}.png") for number in (1, 0)]
    (tmp_path / "list.txt").write_text("\n".join(paths))
    question = Question.checked(metric="kl")
    study, _ = make_media_study(ModelDescription(folder / "vit"), tmp_path / "list.txt", question, ReadOptions(), None)
    assert [example.label for example in study.examples] == paths
