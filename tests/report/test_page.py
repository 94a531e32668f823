"""The report in a browser: choosing, sorting, the keyboard, a phone's screen and the dark theme."""

import io
import re
import shlex

import numpy as np
import pytest
from matplotlib.image import imread
from report import samples
from report.browsers import HEIGHT
from selenium.webdriver import Keys

from jax_headgate._report import save_run

HOSTILE = "</script><script>document.title='broken'</script><img src=x onerror=alert(1)><!-- &amp; $5"
NAMES, EFFECTS = "#effects td:first-child", "#effects td:nth-child(2)"


def test_the_table_sorts_by_number_and_goes_back_to_largest_first(show):
    page = show(samples.sweep())
    largest_first = ["1.2", "0.0", "0.2", "1.1", "0.1", "1.0"]
    assert page.texts(NAMES) == largest_first and page.texts("#order") == ["Largest first."]
    head, effect, *_ = page.find("#effects th button")
    effect.click()
    assert page.texts("#order") == ["Sorted by effect, ascending."]
    assert page.texts(EFFECTS) == ["-4", "-1", "0", "+0.5", "+2", "+10"]
    effect.click()
    assert page.texts(EFFECTS) == ["+10", "+2", "+0.5", "0", "-1", "-4"]
    head.click()
    assert page.texts(NAMES) == ["0.0", "0.1", "0.2", "1.0", "1.1", "1.2"]
    page.find("#unsort")[0].click()
    assert page.texts(NAMES) == largest_first and page.texts("#order") == ["Largest first."]
    assert not page.find("[aria-sort]")


@pytest.mark.parametrize(
    ("scores", "ascending"),
    [
        (samples.pairs(("10.0", "9.10", "9.6")), ["9.10+9.6", "10.0+9.6", "10.0+9.10"]),
        (
            samples.scores("sweep", samples.noisy(3, 4), axes=("name",), labels=("1.0@-2", "1.0@-10", "0.11@3")),
            ["0.11@3", "1.0@-10", "1.0@-2"],
        ),
    ],
    ids=["pairs", "positions"],
)
def test_names_sort_by_their_numbers_and_not_as_they_were_typed(show, scores, ascending):
    page = show(scores)
    page.find("#effects th button")[0].click()
    assert page.texts(NAMES) == ascending


def test_hovering_shows_the_value_and_interval_even_after_sorting(show):
    page = show(samples.sweep())
    page.find("#effects th button")[1].click()
    page.run("scrollTo(0, 0)")
    page.actions().pause(0.1).move_to_element(page.find(".heatmap [data-row]")[0]).perform()
    # -4 plus or minus 4.303 / sqrt(3), from a table of Student's t with two degrees of freedom.
    assert page.find("#tip")[0].text == "0.0: -4\n95% interval: -6.48 to -1.52"
    page.actions().move_to_element(page.find("h1")[0]).perform()
    assert not page.find("#tip")[0].is_displayed()


def test_choosing_a_head_lists_the_prompts_it_affects_most(show):
    page = show(samples.sweep(), width=360)
    assert page.texts("#chosen, #affected .prompt") == ["1.2", "prompt 2", "prompt 3", "prompt 1"]
    page.find(".heatmap [data-row]")[1].click()
    assert page.texts("#chosen, #affected b") == ["0.1", "+2.5", "-1.5", "+0.5"]
    assert page.texts("#affected .hint")[0] == " row 3, baseline 3"
    assert page.texts("#tip")[0].endswith("within noise")
    assert page.texts("#facts dd") == ["+0.5", "-4.47 to +5.47", "0.85", "within noise"]
    page.click(page.find("#effects td button")[1])
    assert page.texts("#chosen, #affected b") == ["0.0", "-5", "-4", "-3"]


def long_sweep():
    """Its heads affect prompts of different lengths most, so the panel's height changes with the choice."""
    prompts = tuple("word " * 5 * length for length in range(1, 17))
    return samples.scores("sweep", samples.noisy(12, 12, 16), examples=prompts)


def top_of(page, element):
    return page.run("return arguments[0].getBoundingClientRect().top", element)


@pytest.mark.parametrize("width", [1280, 390])
def test_a_chosen_row_stays_under_the_pointer_with_its_name_and_value_in_sight(show, width):
    page = show(long_sweep(), width)
    for number in (3, 70, 143):
        button = page.find("#effects td button")[number]
        name, effect = page.texts(NAMES)[number], page.texts(EFFECTS)[number]
        page.run("arguments[0].scrollIntoView({block: 'center'})", button)
        before = top_of(page, button)
        page.actions().double_click(button).perform()
        assert page.texts("#chosen") == [name] and top_of(page, button) == pytest.approx(before, abs=1.5)
        if width < 600:
            [bar] = page.find("#bar")
            assert bar.is_displayed() and page.texts("#bar b") == [f"{name}: {effect}"]
            page.run("arguments[0].click()", bar)
        assert page.texts("#facts dd")[0] == effect
        assert all(0 <= top_of(page, page.find(selector)[0]) < HEIGHT - 30 for selector in ("#chosen", "#facts dd"))


def test_tab_keeps_the_choice_and_enters_the_table_at_it(show):
    page = show(samples.sweep())
    page.find(".heatmap [data-row]")[4].click()
    for _ in range(12):
        page.press(Keys.TAB)
        assert page.texts("#chosen") == ["1.1"]
        if page.find("#effects td :focus"):
            break
    assert page.texts("#effects td :focus") == ["1.1"]
    page.press(Keys.ARROW_DOWN)
    assert page.texts("#chosen") == ["0.1"]


def picture(element):
    return imread(io.BytesIO(element.screenshot_as_png))[..., :3]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_choice_shows_on_the_cell_with_the_fullest_colour(show, theme):
    page = show(samples.sweep())
    page.set_theme(theme)
    brightness = picture(page.find(".heatmap .chosen")[0]).mean(-1)
    middle = brightness[len(brightness) // 2]
    assert np.abs(middle[:5] - middle[len(middle) // 2]).max() > 0.6


def test_noise_and_estimates_are_drawn_differently(show):
    page = show(samples.sweep(exact=np.array([[True, True, False], [True, True, True]])))
    marks = "['::after', '::before'].filter(mark => getComputedStyle(cell, mark).content !== 'none')"
    found = page.run(f"return [...document.querySelectorAll('.heatmap [data-row]')].map(cell => {marks})")
    assert found == [[], ["::after"], ["::before"], [], [], []]


def test_text_from_users_stays_text(show):
    fields = {"examples": (HOSTILE,) * 3, "settings": {"model": "</title><b>", HOSTILE: HOSTILE}}
    details = {"warnings": [HOSTILE, "<b>->1e-9"], "tokens": ["<img src=x>"]}
    command = shlex.join(["headgate", "sweep", "--prompt", HOSTILE])
    page = show(samples.scores("positions", [[[[1, 2, 3]]]], labels=("0",), details=details, **fields), command=command)
    assert page.texts(".prompt, #command") == [HOSTILE] * 3 + [command]
    assert page.texts(".warning, .heatmap th span") == [f"Warning: {HOSTILE}", "Warning: <b>->1e-9", "0 <img src=x>"]
    assert page.texts("#settings dd") == ["</title><b>", HOSTILE]
    assert page.texts("#tokens .token") == ["<img src=x>"]
    assert "</title><b>" in page.driver.title
    assert (len(page.find("script")), len(page.find("img, .warning b"))) == (2, 0)


@pytest.mark.parametrize("kind", ["texts", "sets", "task", "settings"])
def test_text_from_models_and_in_plots_stays_text(show, kind):
    task = {"metric": HOSTILE, "row": 1, "prompt": HOSTILE, "counterfactual": HOSTILE, "tokens": [[0, "<img src=x>"]]}
    task |= {"answers": ["<b>"], "n_answers": 1, "wrong_answers": [], "n_wrong_answers": 0, "named": {"<i>": "<b>"}}
    attention = {"1.2": {"1": [[[1, HOSTILE], [0, "<img src=x>", 0.9]]]}}
    scores, selector, wanted = {
        "texts": (samples.texts((HOSTILE, "")), ".written", HOSTILE),
        "sets": (samples.ablate(labels=("<img src=x>",)), "svg text", "<img src=x>"),
        "task": (samples.sweep(details={"task": task, "attention": attention}), ".attention .token", HOSTILE),
        "settings": (samples.comparison(prompts=HOSTILE), "#differences td", HOSTILE),
    }[kind]
    page = show(scores)
    assert wanted in page.texts(selector)
    assert (len(page.find("script")), len(page.find("img, .setting *"))) == (2, 0)


def test_the_arrows_move_through_the_heatmap_and_each_cell_is_named(show):
    page = show(samples.sweep())
    visited = []
    for key in (Keys.TAB, Keys.ARROW_RIGHT, Keys.ARROW_UP, Keys.ARROW_LEFT, Keys.HOME):
        page.press(key)
        visited += page.texts("#chosen")
    assert visited == ["1.2", "1.2", "0.2", "0.1", "0.0"]
    names = [cell.accessible_name for cell in page.find(".heatmap [data-row]")]
    assert (names[1], names[3], names[5]) == ("0.1: +0.5, within noise", "1.0: 0, exactly zero", "1.2: +10")
    assert [each.aria_role for each in page.find(".heatmap, .heatmap .chosen")] == ["grid", "gridcell"]


def test_non_finite_effects_are_named_and_sort_last(show):
    page = show(samples.broken())
    assert "Warning: the effect of 0.1 is nan on row 3" in page.texts(".warning")
    page.find("#effects th button")[1].click()
    assert page.texts(EFFECTS)[:4] == ["-4", "-1", "0", "+2"]


def wide():
    values = samples.noisy(2, 64, 3) * 1e-6
    return samples.scores("sweep", values, examples=("x" * 900,) * 3, settings={"model": "long" * 50})


# This lists each number that is split over two lines, or is not wholly on the screen.
CUT_NUMBERS = r"""
const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), cut = [];
while (walker.nextNode()) {
  const node = walker.currentNode;
  if (node.parentElement.closest("svg, .heatmap, pre")) continue;
  for (const number of node.data.matchAll(/(?<!\S)[-+]?\d[\d.]*(e-\d+)?%?(?!\S)/g)) {
    const range = new Range();
    range.setStart(node, number.index);
    range.setEnd(node, number.index + number[0].length);
    const boxes = [...range.getClientRects()].filter((box) => box.width);
    if (boxes.length > 1 || boxes[0]?.right > document.documentElement.clientWidth) cut.push(number[0]);
  }
}
return cut;
"""


def check_phone(page):
    assert page.run("return document.documentElement.scrollWidth") <= 360
    assert page.run(CUT_NUMBERS) == []
    [holder] = page.find(".tall")
    assert holder.get_property("scrollWidth") <= holder.get_property("clientWidth")
    is_wider = "[...document.querySelectorAll('.scroll')].filter(each => each.scrollWidth > each.clientWidth + 1)"
    assert page.run(f"return {is_wider}.length") == len(page.find(".cue:not([hidden])"))
    in_pixels = "parseFloat(getComputedStyle(text).fontSize) * text.closest('svg').getScreenCTM().a"
    sizes = page.run(f"return [...document.querySelectorAll('svg text')].map(text => {in_pixels})")
    assert min(sizes, default=99) >= 8.9 and bool(sizes) == bool(page.find("svg"))


def check_keyboard(page):
    page.run("document.querySelector('#effects th:last-child button').focus()")
    page.press(Keys.TAB, Keys.END)
    assert page.texts("#chosen") == page.texts("#effects tr:last-child td:first-child")
    assert page.find("#effects tr:last-child td :focus")


def check_dark(page):
    [plots] = page.find("#plots")
    light = picture(plots)
    page.set_theme("dark")
    assert np.median(light) > 0.8 and np.median(picture(plots)) < 0.3
    ink = "getComputedStyle(text)[text.closest('svg') ? 'fill' : 'color']"
    inks = page.run(f"return [...document.querySelectorAll('h1, svg text')].map(text => {ink})")
    assert all(int(re.search(r"\d+", colour)[0]) > 150 for colour in inks)


@pytest.mark.parametrize("make", [*samples.EVERY, wide])
def test_every_kind_of_page_works_on_a_phone_by_keyboard_and_in_the_dark(show, make):
    scores = make()
    page = show(scores, width=360, command="headgate sweep " + "long/path/" * 20)
    assert page.run("return performance.getEntriesByType('resource').length") == 0
    n_singles = len(page.find("#singles td:first-child"))
    assert len(page.find("#effects tbody tr")) + n_singles == len(scores.entries())
    assert page.find("#facts dd") and page.find(".heatmap [data-row], svg") and not page.find("img")
    for check in (check_phone, check_keyboard, check_dark):
        check(page)


def test_a_circuit_shows_its_heads_and_the_rows_of_held_out_prompts(show):
    page = show(samples.circuit())
    assert page.texts("dd")[:3] == ["9.6, 9.10", "0.9", "0.95"]
    assert [text.split(",")[0] for text in page.texts("#affected .hint")] == [" row 5", " row 6", " row 2"]


def test_choosing_a_node_shows_all_that_it_reads_and_feeds(show):
    kept = {"embed->v.0.1": -1, "embed->k.1.0": 0.25, "0.1->q.1.0": -0.5, "embed->q.1.0": 0.75, "1.0->mlp.1": 0.125}
    page = show(samples.edge_circuit(kept | {"mlp.1->out": -2, "1.0->out": -3}))
    page.click(page.find('.node[data-node="1.0"]')[0])
    lists = dict(zip(page.texts("#node dt"), (" ".join(text.split()) for text in page.texts("#node dd"))))
    assert lists == {
        "Its query reads": "embed +0.75 0.1 -0.5",
        "Its key reads": "embed +0.25",
        "Its value reads": "nothing in the circuit",
        "It feeds": "out -3 mlp.1 +0.125",
    }
    assert sorted(page.texts(".edge.dimmed title")) == ["embed->v.0.1: -1", "mlp.1->out: -2"]
    page.find('#node [data-node="0.1"]')[0].click()
    assert page.texts("#node h3") == ["0.1"]
    page.run("document.querySelector('.node.picked').focus()")
    page.press(Keys.ARROW_UP)
    assert page.texts("#node h3") == ["embed"]


@pytest.mark.parametrize(("positions", "examples"), [(3000, 2), (8, 3000)])
def test_the_page_stays_small_for_thousands_of_positions_or_prompts(tmp_path, positions, examples):
    values = np.random.default_rng(0).normal(size=(6, 6, positions, examples))
    values[4, 2, 5] += 100
    labels, prompts = tuple(map(str, range(positions))), tuple(f"{i} " * 500 for i in range(examples))
    save_run(samples.scores("positions", values, labels=labels, examples=prompts), tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len(page) < 1_800_000
    assert re.search(r"<td[^>]*><button[^>]*>(.*?)<", page)[1] == "4.2@5"
    assert ("heads.csv has all" in page) == (positions == 3000)
