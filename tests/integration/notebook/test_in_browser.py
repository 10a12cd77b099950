"""`%%ranks` cells in JupyterLab."""

import pytest
from lab import running_lab
from playwright.sync_api import expect

CELLS = [
    "%load_ext distdebug\n%distdebug start -n 3",
    "%%ranks\nimport time, torch.distributed as dist\nprint('eval')\nif dist.get_rank() != 1:\n    dist.barrier()",
    "%%ranks\nprint('asleep')\ntime.sleep(600)",
    "%%ranks\nfrom IPython.display import clear_output\nprint('gone')\nclear_output()\ndist.get_world_size()",
]


@pytest.mark.slow
def test_a_hung_cell_has_the_card_and_the_stop_button_explains_itself(workspace):
    with running_lab(workspace, CELLS, theme="JupyterLab Dark") as lab:
        outputs = lab.page.locator(".jp-Cell .jp-OutputArea")
        lab.run_cell(0)
        expect(outputs.nth(0)).to_contain_text("Ready")
        lab.run_cell(1)
        card = outputs.nth(1).locator(".distdebug")
        expect(card).to_contain_text("Ranks 0, 2 are still waiting")
        expect(card.get_by_role("tabpanel")).to_contain_text("rank 1 (blamed)")
        card.get_by_role("button", name="Interrupt").click()
        expect(card).to_contain_text("The ranks were freed")
        expect(card).not_to_contain_text("still waiting")

        lab.run_cell(2)
        expect(outputs.nth(2)).to_contain_text("[0-2] asleep")
        lab.page.get_by_role("button", name="Interrupt the kernel").click()
        expect(outputs.nth(2)).to_contain_text("ranks 0-2 were at  In[3]:3  time.sleep(600)")
        expect(outputs.nth(2)).not_to_contain_text("Traceback")
        expect(card).to_contain_text("The ranks have run other code since")
        expect(card).to_contain_text("dist.barrier()")

        lab.run_cell(3)
        expect(outputs.nth(3)).to_have_text("ranks 0-2: 3")
        assert lab.errors == []
