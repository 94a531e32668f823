import base64
import io
import os
import re
import shutil
import zlib

import numpy as np
import pytest
from matplotlib.image import imread
from report import samples

from jax_headgate._report import save_run

HOSTILE = "</script><script>document.title='broken'</script><img src=x onerror=alert(1)><!-- &amp; $5"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver", reason="the browser tests need selenium")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not (chromium and shutil.which("chromedriver")):
        pytest.skip("the browser tests need chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update disable-dev-shm-usage"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"  # Chromium does not start as root without it.
    for flag in (*flags.split(), f"user-data-dir={tmp_path_factory.mktemp('chromium')}"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def show(browser, tmp_path):
    def show(scores, width=1200, command=None):
        save_run(scores, tmp_path, command=command)
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "", "features": []})
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get((tmp_path / "report.html").as_uri())
        return lambda selector: browser.find_elements("css selector", selector)

    yield show
    assert browser.get_log("browser") == []


def texts(elements):
    return [element.get_property("textContent") for element in elements]


def test_the_table_starts_with_the_largest_effects_and_sorts_by_number(show):
    find = show(samples.sweep())
    assert texts(find("#effects td:first-child")) == ["1.2", "0.0", "0.2", "1.1", "0.1", "1.0"]
    head, effect, *_ = find("#effects th button")
    assert texts(find("#order")) == ["Largest first."]
    effect.click()
    assert texts(find("#order")) == ["Sorted by effect, ascending."]
    assert texts(find("#effects td:nth-child(2)")) == ["-4", "-1", "+0", "+0.5", "+2", "+10"]
    effect.click()
    assert texts(find("#effects td:nth-child(2)")) == ["+10", "+2", "+0.5", "+0", "-1", "-4"]
    head.click()
    assert texts(find("#effects td:first-child")) == ["0.0", "0.1", "0.2", "1.0", "1.1", "1.2"]


def test_hovering_shows_the_value_and_interval_even_after_sorting(show, browser):
    from selenium.webdriver import ActionChains

    find = show(samples.sweep())
    find("#effects th button")[1].click()
    ActionChains(browser, duration=0).move_to_element(find(".heatmap [data-row]")[0]).perform()
    # -4 plus or minus 4.303 / sqrt(3), from a table of Student's t with two degrees of freedom.
    assert find("#tip")[0].text == "0.0: -4\n95% interval: -6.48 to -1.52"
    ActionChains(browser, duration=0).move_to_element(find("h1")[0]).perform()
    assert not find("#tip")[0].is_displayed()


def test_choosing_a_head_lists_the_prompts_it_affects_most(show):
    find = show(samples.sweep(), width=360)
    assert texts(find("#chosen, #affected .prompt")) == ["1.2", "prompt 2", "prompt 3", "prompt 1"]
    find(".heatmap [data-row]")[1].click()
    assert texts(find("#chosen, #affected b")) == ["0.1", "+2.5", "-1.5", "+0.5"]
    assert texts(find("#affected .hint"))[0] == " row 3, baseline 3"
    assert find("#tip")[0].text.endswith("within noise")
    assert texts(find("#facts dd")) == ["+0.5", "-4.47 to +5.47", "0.85", "measured, not estimated; within noise"]
    find("#effects td button")[1].click()
    assert texts(find("#chosen, #affected b")) == ["0.0", "-5", "-4", "-3"]


def test_noise_and_estimates_are_drawn_differently(show):
    exact = np.array([[True, True, False], [True, True, True]])
    cells = show(samples.sweep(exact=exact))(".heatmap [data-row]")
    patterns = [re.findall(r"\w+-gradient", cell.value_of_css_property("background-image")) for cell in cells]
    assert patterns == [[], ["radial-gradient"], ["linear-gradient"], [], [], []]


def test_text_from_users_stays_text(show, browser):
    fields = {"examples": (HOSTILE,) * 3, "settings": {"model": "</title><b>", HOSTILE: HOSTILE}}
    details = {"warnings": [HOSTILE], "tokens": ["<img src=x>"]}
    scores = samples.scores("positions", [[[[1, 2, 3]]]], labels=("0",), details=details, **fields)
    find = show(scores, command=HOSTILE)
    assert texts(find(".prompt, #command")) == [HOSTILE] * 4
    assert texts(find(".warning, .heatmap th span")) == [f"Warning: {HOSTILE}", "0 <img src=x>"]
    assert texts(find("main > dl dd")) == ["</title><b>", HOSTILE]
    assert texts(find("#tokens .token")) == ["<img src=x>"]
    assert "</title><b>" in browser.title
    assert (len(find("script")), len(find("img"))) == (2, 0)


@pytest.mark.parametrize("kind", ["texts", "sets", "task"])
def test_text_from_models_and_in_plots_stays_text(show, kind):
    task = {"metric": HOSTILE, "row": 1, "prompt": HOSTILE, "counterfactual": HOSTILE, "tokens": [[0, "<img src=x>"]]}
    task |= {"answers": ["<b>"], "n_answers": 1, "wrong_answers": [], "n_wrong_answers": 0, "named": {"<i>": "<b>"}}
    attention = {"1.2": {"1": [[[1, HOSTILE], [0, "<img src=x>", 0.9]]]}}
    scores, selector, wanted = {
        "texts": (samples.texts((HOSTILE, "")), ".written", HOSTILE),
        "sets": (samples.ablate(labels=("<img src=x>",)), "svg text", "<img src=x>"),
        "task": (samples.sweep(details={"task": task, "attention": attention}), ".attention .token", HOSTILE),
    }[kind]
    find = show(scores)
    assert wanted in texts(find(selector))
    assert (len(find("script")), len(find("img, .setting *"))) == (2, 0)


def test_the_arrows_move_through_the_heatmap_and_each_cell_is_named(show, browser):
    from selenium.webdriver import Keys

    find = show(samples.sweep())
    visited = []
    for key in (Keys.TAB, Keys.ARROW_RIGHT, Keys.ARROW_UP, Keys.ARROW_LEFT, Keys.HOME):
        browser.switch_to.active_element.send_keys(key)
        visited += texts(find("#chosen"))
    assert visited == ["1.2", "1.2", "0.2", "0.1", "0.0"]
    names = [cell.accessible_name for cell in find(".heatmap [data-row]")]
    assert (names[1], names[3], names[5]) == ("0.1: +0.5, within noise", "1.0: +0, exactly zero", "1.2: +10")
    assert [each.aria_role for each in find(".heatmap, .heatmap .chosen")] == ["grid", "gridcell"]


def test_non_finite_effects_are_named_and_sort_last(show):
    find = show(samples.broken())
    assert "Warning: the effect of 0.1 is nan on row 3" in texts(find(".warning"))
    find("#effects th button")[1].click()
    assert texts(find("#effects td:nth-child(2)"))[:4] == ["-4", "-1", "+0", "+2"]


def wide():
    values = samples.noisy(2, 64, 3)
    return samples.scores("sweep", values, examples=("x" * 900,) * 3, settings={"model": "/long" * 40})


def picture(element):
    return imread(io.BytesIO(element.screenshot_as_png))[..., :3]


def check_phone(browser, find):
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
    in_pixels = "parseFloat(getComputedStyle(text).fontSize) * text.closest('svg').getScreenCTM().a"
    sizes = browser.execute_script(f"return [...document.querySelectorAll('svg text')].map(text => {in_pixels})")
    assert min(sizes, default=99) >= 9 and bool(sizes) == bool(find("svg"))


def check_keyboard(browser, find):
    from selenium.webdriver import Keys

    # The table's body is the last stop, after the plots and the table's headings.
    stops = len(find(".graph, .heatmap, #effects th")) + 1
    for key in (*[Keys.TAB] * stops, Keys.END):
        browser.switch_to.active_element.send_keys(key)
    assert texts(find("#chosen")) == texts(find("#effects tr:last-child td:first-child"))
    assert browser.switch_to.active_element == find("#effects tr:last-child td button")[0]


def check_dark(browser, find):
    [columns] = find(".columns > section:first-child")
    light = picture(columns)
    dark_theme = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", dark_theme)
    assert np.median(light) > 0.8 and np.median(picture(columns)) < 0.3
    ink = "getComputedStyle(text)[text.closest('svg') ? 'fill' : 'color']"
    inks = f"return [...document.querySelectorAll('h1, svg text')].map(text => {ink})"
    assert all(int(re.search(r"\d+", colour)[0]) > 150 for colour in browser.execute_script(inks))


def check_print(browser, find):
    """Even from a dark screen."""
    dark_theme = [{"name": "prefers-color-scheme", "value": "dark"}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print", "features": dark_theme})
    [holder] = find(".tall")
    assert holder.get_property("clientHeight") >= find("#effects")[0].get_property("offsetHeight")
    assert find("body")[0].value_of_css_property("background-color") == "rgba(255, 255, 255, 1)"
    assert {each.value_of_css_property("print-color-adjust") for each in find(".heatmap .chosen, h1")} == {"exact"}


@pytest.mark.parametrize("make", [*samples.EVERY, wide])
def test_every_kind_of_page_works_on_a_phone_by_keyboard_in_the_dark_and_in_print(show, browser, make):
    scores = make()
    find = show(scores, width=360, command="headgate sweep " + "/long/path" * 20)
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert len(find("#effects tbody tr")) == len(scores.entries())
    assert find("#affected .prompt") and find(".heatmap [data-row], svg") and not find("img")
    for check in (check_phone, check_keyboard, check_dark, check_print):
        check(browser, find)


def test_numbers_in_the_table_stay_on_one_line_on_a_phone(show, browser):
    find = show(samples.ablate(), width=360)
    count_lines = "const text = new Range(); text.selectNodeContents(arguments[0]); return text.getClientRects().length"
    numbers = find("#effects td:not(:first-child, :last-child)")
    assert {browser.execute_script(count_lines, cell) for cell in numbers} == {1}


def test_a_printed_heatmap_has_its_colours(show, browser):
    show(samples.sweep())
    pdf = base64.b64decode(browser.execute_cdp_cmd("Page.printToPDF", {"printBackground": False})["data"])
    streams = re.findall(rb"(?s)FlateDecode[^>]*>>\s*stream\r?\n(.*?)endstream", pdf)
    fills = re.findall(rb"([\d.]+) ([\d.]+) ([\d.]+) rg", b"".join(map(zlib.decompress, streams)))
    # The darkest blue of the scale, #053061, is that of the largest effect.
    assert (5, 48, 97) in {tuple(round(255 * float(part)) for part in fill) for fill in fills}


def test_a_circuit_shows_its_heads_and_the_rows_of_held_out_prompts(show):
    find = show(samples.circuit())
    assert texts(find("dd"))[:3] == ["9.6, 9.10", "0.9", "0.95"]
    assert [text.split(",")[0] for text in texts(find("#affected .hint"))] == [" row 5", " row 6", " row 2"]


@pytest.mark.parametrize(("positions", "examples"), [(3000, 2), (8, 3000)])
def test_the_page_stays_small_for_thousands_of_positions_or_prompts(tmp_path, positions, examples):
    values = np.random.default_rng(0).normal(size=(6, 6, positions, examples))
    values[4, 2, 5] += 100
    labels, prompts = tuple(map(str, range(positions))), tuple(f"{i} " * 500 for i in range(examples))
    save_run(samples.scores("positions", values, labels=labels, examples=prompts), tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len(page) < 1_500_000
    assert re.search(r"<td[^>]*><button[^>]*>(.*?)<", page)[1] == "4.2@5"
    assert ("heads.csv has all" in page) == (positions == 3000)
