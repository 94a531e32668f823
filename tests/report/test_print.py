"""The report as the PDF that a browser prints."""

import re

import numpy as np
from report import samples


def sheets(pdf):
    return [" ".join(sheet.extract_text().replace("\ufb00", "ff").split()) for sheet in pdf.pages]


def test_a_table_has_its_headings_on_every_sheet_and_loses_no_row(show):
    scores = samples.scores("sweep", samples.noisy(12, 12, 8))
    texts = sheets(show(scores).pdf())
    rows = [re.findall(r"(\d+\.\d+) ?[-+]\S+ [-+]\S+ to ", text) for text in texts]
    with_rows = [text for text, own in zip(texts, rows) if own]
    assert len(with_rows) >= 3 and all(re.search("Head ?Effect 95% interval", text) for text in with_rows)
    assert sorted(name for own in rows for name in own) == sorted(scores.layout.names)


def test_effects_that_are_exactly_zero_are_counted_and_not_printed(show):
    values = samples.noisy(12, 12, 6, 4)
    values[:, :, :5] = 0
    text = " ".join(sheets(show(samples.scores("positions", values, labels=tuple("012345"))).pdf()))
    assert "The 720 that are exactly zero are not printed" in text
    assert set(re.findall(r"\d+\.\d+@(\d)", text)) == {"5"}


def test_a_heatmap_prints_in_solid_colours_and_shapes_even_from_a_dark_screen(show):
    page = show(samples.sweep(exact=np.array([[True, True, False], [True, True, True]])))
    page.set_theme("dark")
    pdf = page.pdf()
    drawn = b"".join(sheet.get_contents().get_data() for sheet in pdf.pages)
    fills = re.findall(rb"([\d.]+) ([\d.]+) ([\d.]+) rg", drawn)
    # The darkest blue of the light theme's scale, #053061, is that of the largest effect.
    assert (5, 48, 97) in {tuple(round(255 * float(part)) for part in fill) for fill in fills}
    # Some readers drop gradients and patterns.
    assert not any(sheet["/Resources"].get(kind) for sheet in pdf.pages for kind in ("/Pattern", "/Shading"))


def test_a_circuit_prints_its_graph_and_what_each_node_reads(show):
    text = " ".join(sheets(show(samples.edge_circuit()).pdf()))
    assert "An arrow is red if ablating that edge" in text and re.search("Its value reads ?embed ?-1", text)
