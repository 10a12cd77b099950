"""Drives `distdebug lab` in Chromium."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import nbformat
import psutil
import pytest
from helpers import eventually
from playwright.sync_api import expect, sync_playwright


class Lab:
    def __init__(self, page):
        self.page = page
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error) if "blob:" in str(error.stack) else None)
        page.on("dialog", lambda dialog: (self.errors.append(dialog.message), dialog.dismiss()))
        self.requests = []
        page.on("request", lambda request: self.requests.append(request.url))

    def run_cell(self, index):
        self.page.locator(".jp-Cell .cm-content").nth(index).click()
        self.page.keyboard.press("Control+Enter")

    def save(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")

    def reopen_without_its_kernel(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.reload()

    def reload(self):
        self.save()
        self.page.reload()
        self.wait_for_kernel()

    def wait_for_kernel(self):
        expect(self.page.locator("#jp-main-statusbar")).to_contain_text("| Idle")


def _chromium():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        end = pytest.fail if os.environ.get("DISTDEBUG_REQUIRE_BROWSER") else pytest.skip
        end("Chromium is not on PATH; install it, or set CHROMIUM")
    return path


def _server_info(runtime):
    for path in runtime.glob("jpserver-*.json"):
        if (text := path.read_text()).endswith("}"):
            return json.loads(text)
    return None


def _stop(server):
    """Jupyter can wait for ever on a kernel that is still starting."""
    server.terminate()
    try:
        server.wait(20)
    except subprocess.TimeoutExpired:
        for child in psutil.Process(server.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        server.kill()


@contextmanager
def running_lab(folder, cells, *, theme="JupyterLab Light"):
    chromium = _chromium()
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c.strip()) for c in cells], metadata=kernel)
    nbformat.write(notebook, folder / "test.ipynb")
    private = folder / ".jupyter"
    settings = private / "settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "themes.jupyterlab-settings").write_text(json.dumps({"theme": theme}))
    (settings / "notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))
    homes = {"JUPYTER_RUNTIME_DIR": "runtime", "JUPYTER_CONFIG_DIR": "config", "JUPYTERLAB_SETTINGS_DIR": "settings"}
    homes["JUPYTERLAB_WORKSPACES_DIR"] = "workspaces"
    env = {**os.environ, **{name: str(private / path) for name, path in homes.items()}}
    command = ["distdebug", "lab", "--folder", folder, "--no-browser", "--allow-root", "--port=0"]
    command += ["--LabApp.extension_manager=readonly", "--LabApp.expose_app_in_browser=True"]
    with subprocess.Popen(command, env=env) as server, sync_playwright() as playwright:
        try:
            info = eventually(lambda: _server_info(private / "runtime"), timeout=60)
            browser = playwright.chromium.launch(executable_path=chromium)
            lab = Lab(browser.new_page(viewport={"width": 1400, "height": 1500}))
            lab.page.set_default_timeout(120_000)
            expect.set_options(timeout=120_000)
            lab.page.goto(f"{info['url']}lab/tree/test.ipynb?token={info['token']}")
            lab.wait_for_kernel()
            yield lab
        finally:
            _stop(server)
