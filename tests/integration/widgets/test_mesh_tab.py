"""The Mesh tab, in real JupyterLab."""

import pytest
from lab import running_lab
from made_up_mesh import write_64_ranks
from playwright.sync_api import expect


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_choosing_a_tensor_colours_the_ranks(workspace):
    write_64_ranks(workspace / "out")
    with running_lab(workspace, ["import distdebug\ndistdebug.load('out').mesh()", "distdebug.load('out')"]) as lab:
        lab.run_cell(0)
        widget = lab.page.locator(".distdebug").first
        ranks = widget.locator(".dd-mesh-rank")
        expect(ranks).to_have_count(64)
        expect(ranks.nth(9)).to_contain_text("[1024:2048, 1792:3584]")
        ranks.nth(9).hover()
        expect(widget.locator(".dd-mesh-lit b")).to_have_text(["9", "41"])
        widget.get_by_label("Find a tensor").fill("layers.11.")
        widget.get_by_role("button", name="model.layers.11.norm.weight").click()
        expect(ranks.nth(9)).to_have_text("9[1024:2048]")
        expect(widget.locator(".dd-mesh-picture div")).to_have_text(["16 ranks"] * 4)

        lab.run_cell(1)
        widget = lab.page.locator(".distdebug").nth(1)
        expect(widget).to_be_visible()
        widget.get_by_role("tab", name="Mesh").click()
        expect(widget.get_by_role("tabpanel")).to_contain_text("model.layers.{0-11}.down")
        assert lab.errors == []
