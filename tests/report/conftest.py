import pytest
from report.browsers import Chromium, Firefox

from jax_headgate._report.page import page


@pytest.fixture(scope="session", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def browser(request, tmp_path_factory):
    opened = {"chromium": Chromium, "firefox": Firefox}[request.param](tmp_path_factory.mktemp(request.param))
    yield opened
    opened.driver.quit()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a result's report, and gives the browser. No script may fail on it."""

    def show(scores, width=1200, command=None):
        (tmp_path / "report.html").write_text(page(scores, command), "utf-8")
        browser.set_theme("light")
        browser.set_width(width)
        browser.driver.get((tmp_path / "report.html").as_uri())
        return browser

    yield show
    assert browser.errors() == []
