import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

import pipeline
from tests.synthetic import NAMES


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_works_offline_at_any_width_and_keeps_names_as_text(dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    plan = json.loads((copy / ".cgnc/plan.json").read_text())
    plan["class_names"][426] = NAMES[2]
    plan["generators"][0]["history"] = [{"views": views, "loss": 1 / views, "held_out": None} for views in (1, 2)]
    (copy / ".cgnc/plan.json").write_text(json.dumps(plan))
    path = pipeline.report(copy, tmp_path / "page.html")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        ).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"file://{path}")
        assert [url for url in requests if not url.startswith("data:")] == [f"file://{path}"]
        assert NAMES[2] in page.locator(".heat th").all_inner_texts()
        assert {"Victims", "Success by target", "Base against MFT", "Training", "Examples"} <= set(
            page.locator("h2").all_inner_texts()
        )
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (1 + 3 * 12)
        black = next(row for row in pipeline.stats(copy, by="victim,kind").to_pylist() if not row["is_surrogate"])
        assert page.locator("#victims tr").nth(1).locator("td").all_inner_texts()[:3] == [
            f"{black['victim']} multi-target, eps 16",
            "28",
            f"{100 * black['success']:.1f} inconclusive",
        ]
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
