"""Chromium without a screen and without a network, driven by its DevTools protocol."""

import base64
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import numpy as np
from PIL import Image
from websockets.sync.client import connect

PROGRAM = shutil.which("chromium")
_FLAGS = [
    *("--headless", "--no-sandbox", "--no-first-run", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    *("--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--remote-debugging-port=0"),
    *("--disable-extensions", "--disable-breakpad", "--window-size=1200,850"),
]
_IS_DRAWN = "window.viewer?.layerManager.managedLayers.length > 0 && viewer.isReady()"


class Browser:
    def __init__(self, socket):
        self._socket, self._numbers, self._session = socket, itertools.count(), {}
        self.requested = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Network.enable")

    def call(self, method, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params}
        self._socket.send(json.dumps(message | self._session))
        while (reply := json.loads(self._socket.recv(120))).get("id") != number:
            if reply.get("method") == "Network.requestWillBeSent":
                self.requested.append(reply["params"]["request"]["url"])
        return reply["result"]

    def evaluate(self, script):
        found = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        return found["result"].get("value")

    def show(self, url):
        """Open Neuroglancer, and return the window's pixels once all its data is drawn."""
        self.evaluate("window.viewer = undefined")
        self.call("Page.navigate", url=url)
        before = None
        for _ in range(400):
            time.sleep(0.15)
            if self.evaluate(_IS_DRAWN):
                png = self.call("Page.captureScreenshot", optimizeForSpeed=True)["data"]
                if png == before:
                    return np.array(Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB"))
                before = png
        raise TimeoutError(self.evaluate("document.body.innerText"))


@contextmanager
def chromium(folder):
    command = [PROGRAM, *_FLAGS, f"--user-data-dir={folder}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            url = next(line for line in process.stderr if "ws://" in line).split()[-1]
            with connect(url, max_size=None, proxy=None, ping_interval=None) as socket:
                yield Browser(socket)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
