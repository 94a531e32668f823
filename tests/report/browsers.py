"""Chromium and Firefox behind one interface. They differ in how a test sets the screen and the theme."""

import base64
import io
import os
import shutil

import pypdf
import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

_CHROMIUM_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync "
    "disable-component-update disable-dev-shm-usage"
)
HEIGHT = 800


def _program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        pytest.skip(f"the browser tests need {names[0]} on PATH")
    return found


class Browser:
    """Each subclass starts a `driver`."""

    def find(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)", selector)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def click(self, element):
        """Scroll an element to the middle of the screen, where no bar covers it, and click it."""
        self.run("arguments[0].scrollIntoView({block: 'center'})", element)
        self.actions().click(element).perform()

    def press(self, *keys):
        self.actions().send_keys(*keys).perform()

    def actions(self):
        return webdriver.ActionChains(self.driver, duration=0)

    def pdf(self):
        """Print the page, and return a reader of the PDF."""
        return pypdf.PdfReader(io.BytesIO(base64.b64decode(self.driver.print_page())))


class Chromium(Browser):
    def __init__(self, folder):
        options = webdriver.ChromeOptions()
        options.binary_location = _program("chromium", "chromium-browser")
        flags = [*_CHROMIUM_FLAGS.split(), f"user-data-dir={folder}"]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            flags.append("no-sandbox")  # Chromium does not start as root without it.
        for flag in flags:
            options.add_argument(f"--{flag}")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))

    def set_width(self, width):
        screen = {"width": width, "height": HEIGHT, "deviceScaleFactor": 1, "mobile": width < 600}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)

    def set_theme(self, theme):
        features = [{"name": "prefers-color-scheme", "value": theme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def errors(self):
        return self.driver.get_log("browser")


class Firefox(Browser):
    def __init__(self, folder):
        options = webdriver.FirefoxOptions()
        options.binary_location = _program("firefox-esr", "firefox")
        options.add_argument("-headless")
        options.enable_bidi = True
        # A phone's scroll bars take no room.
        options.set_preference("ui.useOverlayScrollbars", 1)
        # The theme is a preference, which only a script with this access can change.
        environment = {**os.environ, "MOZ_REMOTE_ALLOW_SYSTEM_ACCESS": "1"}
        service = webdriver.FirefoxService(
            _program("geckodriver"), service_args=["--profile-root", str(folder)], env=environment
        )
        self.driver, self._errors = webdriver.Firefox(options, service), []
        self.driver.script.add_javascript_error_handler(self._errors.append)

    def set_width(self, width):
        window = self.driver.current_window_handle
        self.driver.browsing_context.set_viewport(context=window, viewport={"width": width, "height": HEIGHT})

    def set_theme(self, theme):
        with self.driver.context(self.driver.CONTEXT_CHROME):
            script = "Services.prefs.setIntPref('layout.css.prefers-color-scheme.content-override', arguments[0])"
            self.run(script, {"dark": 0, "light": 1}[theme])
        # The page learns of the change a moment later.
        has_theme = f"return matchMedia('(prefers-color-scheme: {theme})').matches"
        WebDriverWait(self.driver, 10, poll_frequency=0.02).until(lambda _: self.run(has_theme))

    def errors(self):
        errors = list(self._errors)
        self._errors.clear()
        return errors
