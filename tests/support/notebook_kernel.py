"""A real kernel, and what its cells show as JupyterLab would leave it."""

import re

from jupyter_client.manager import start_new_kernel


class Kernel:
    def __init__(self, folder=None):
        self.manager, self.client = start_new_kernel(cwd=folder)
        self.run("%load_ext distdebug\nimport distdebug")

    def run(self, code, on_text=lambda text: None):
        """Returns the cell's status, its text as it finally stands, and its rich outputs."""
        outputs = {}

        def collect(message):
            kind, content = message["msg_type"], message["content"]
            data = content.get("data") or {"text/plain": content.get("text") or "\n".join(content.get("traceback", []))}
            key = content.get("transient", {}).get("display_id", object())
            if kind == "clear_output":
                outputs.clear()
            elif kind in ("stream", "error", "display_data", "execute_result") or key in outputs:
                outputs[key] = data
                on_text(data.get("text/plain", ""))

        reply = self.client.execute_interactive(code, output_hook=collect, timeout=90, stop_on_error=False)
        text = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(data.get("text/plain", "") for data in outputs.values()))
        return reply["content"]["status"], text, list(outputs.values())

    def text(self, code):
        """Returns the text of a cell that must not fail."""
        status, text, _ = self.run(code)
        assert status == "ok", text
        return text

    def complete(self, code):
        reply = self.client.complete(code, reply=True, timeout=60)["content"]
        return [code[: reply["cursor_start"]].rpartition("\n")[2] + match for match in reply["matches"]]

    def close(self, now=False):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=now)
