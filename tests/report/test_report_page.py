"""The report page in Chromium, driven by real mouse, keyboard and touch events."""

import re
import shutil
from dataclasses import replace
from itertools import combinations

import pytest

from memplan.plan import Arena, Layer, Plan, PlannedBuffer, Step, TradeoffPoint
from memplan.report.page import render_html

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

MARKUP_NAME = "</title></script><b>\"größe\" & '$x'"
DESKTOP = {"viewport": {"width": 1300, "height": 700}}
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
# Ten thousand buffers of 64 bytes, spread over 16 MiB.
TRACE = Plan(
    "trace",
    (Arena("global", 1 << 24, 128, 640_000, peak_step=7001),),
    tuple(
        PlannedBuffer(MARKUP_NAME if t == 7001 else f"b{t}", "", 64, t * 1664, t, t + 2)
        for t in range(10_000)
    ),
)
STEM = Layer("/encoder/layer.0/attention/self/query/MatMul", "MatMul", fused=("/stem/Relu",))
HEAD, MIDDLE = Layer("head", "Gemm"), Layer("middle", "Add")
MODEL = Plan(
    "main",
    (Arena("global", 3072, 3072, 4096, peak_step=1),),
    (
        PlannedBuffer("%a", "memref<1x64x112x112xf32>", 2048, 0, 0, 3, first_layer=STEM),
        PlannedBuffer("%ab", "memref<256xf32>", 1024, 2048, 1, 2, "m.mlir:4:5", kept="it escapes"),
        PlannedBuffer("%c", "memref<250xf32>", 1000, 2048, 3, 4, last_layer=HEAD),
    ),
    steps=tuple(Step("linalg.generic", None, layer) for layer in (STEM, STEM, MIDDLE, HEAD)),
    tradeoff=(
        TradeoffPoint("--disable stream", 9000, 0),
        TradeoffPoint("--memory-limit 329920", 4400, 0.001),
        TradeoffPoint("--memory-limit 187610", 4000, 0.002),
        TradeoffPoint("", 3072, 0.05),
    ),
)


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def open_page(browser, tmp_path):
    errors = []

    def open_plan(plan, device=DESKTOP):
        (path := tmp_path / "plan.html").write_text(render_html(plan, MARKUP_NAME), "utf-8")
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **device)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        return page

    yield open_plan
    for context in browser.contexts:
        context.close()
    assert errors == []


def get_boxes(page, selector):
    script = "elements => elements.map(element => element.getBoundingClientRect().toJSON())"
    return page.eval_on_selector_all(selector, script)


def get_center(page, selector):
    box = get_boxes(page, selector)[0]
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def get_visible_steps(page):
    first, *_, last = map(int, page.locator(".chart .step").all_text_contents())
    return first, last


def search(page, query):
    page.fill("#search", query)
    names = page.eval_on_selector_all(".match", "all => all.map(match => match.dataset.names)")
    return [name.partition("\n")[0] for name in names]


def test_page_is_self_contained_and_escapes_names(open_page):
    assert not re.search(r"\b(src|href)=|url\(|@import", render_html(TRACE, MARKUP_NAME))
    page = open_page(TRACE)
    assert search(page, "GRÖßE") == [MARKUP_NAME]
    assert page.text_content("#matches") == "1 of 10000 buffers"
    assert page.locator("b").count() == 0


def test_enter_outlines_zooms_to_and_scrolls_to_thin_buffer(open_page):
    page = open_page(TRACE, {"viewport": {"width": 1300, "height": 500}})
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert search(page, "b123") == ["b123"]
    page.keyboard.press("Enter")
    (box,), (frame,) = get_boxes(page, ".selection"), get_boxes(page, ".frame")
    assert box["width"] > frame["width"] / 4 and box["height"] > frame["height"] / 5
    assert max(frame["top"], get_boxes(page, "nav")[0]["bottom"]) < box["top"] < box["bottom"] < 500
    for selector in ".selection", ".match":
        stroke = page.eval_on_selector(selector, "element => getComputedStyle(element).stroke")
        assert stroke == "rgb(176, 0, 90)"
    assert page.text_content(".details pre").startswith("b123\n64 bytes at offset 204,672")


def test_search_by_name_layer_and_size(open_page):
    page = open_page(MODEL)
    assert search(page, "%a") == search(page, "a") == search(page, '"%a"') == ["%a"]
    assert search(page, "%a*") == ["%a", "%ab"]
    assert search(page, "stem/relu") == search(page, "middle") == ["%a"]
    assert search(page, "head") == search(page, "1000") == search(page, "1,000 bytes") == ["%c"]
    assert search(page, '"hea"') == []
    search(page, "%a*")
    for name in "%a ", "%ab ", "%a ":
        page.keyboard.press("Enter")
        assert page.text_content(".details pre").startswith(name)


def test_details_can_be_selected_and_copied(open_page):
    page = open_page(MODEL, {"viewport": {"width": 1300, "height": 1000}})
    page.mouse.move(*get_center(page, ".buffer"))
    assert page.inner_text("#tooltip").startswith("%a ")
    page.mouse.click(*get_center(page, ".buffer"))
    page.locator(".details pre").click(click_count=3, position={"x": 5, "y": 5})
    assert page.evaluate("getSelection().toString()").startswith("%a  memref<")
    page.click(".details button")
    assert "2,048 bytes" in page.evaluate("navigator.clipboard.readText()")
    page.mouse.move(*get_center(page, ".buffer"))
    page.focus(".chart")
    for key in "n", "Control+c", "Tab", "Tab":
        page.keyboard.press(key)
    assert page.evaluate("navigator.clipboard.readText()").startswith("%ab ")
    assert page.is_hidden("#tooltip")
    assert get_boxes(page, ".details")[0]["bottom"] <= get_boxes(page, "table")[0]["top"]


def test_wheel_scrolls_page_and_zooms_only_with_modifier(open_page):
    page = open_page(TRACE)
    page.mouse.move(*(center := get_center(page, ".frame")))
    page.keyboard.down("Control")
    page.mouse.wheel(0, -300)
    page.keyboard.up("Control")
    page.wait_for_function("document.querySelector('.step').textContent != 0")
    assert get_visible_steps(page) == pytest.approx((3160, 6840), abs=20)
    page.mouse.down()
    page.mouse.move(1299, center[1], steps=2)
    page.mouse.up()
    steps = get_visible_steps(page)
    assert steps == pytest.approx((1220, 4900), abs=200)
    page.mouse.move(*center)
    page.mouse.wheel(0, 100)
    page.wait_for_function("scrollY > 0")
    assert get_visible_steps(page) == steps
    page.click("#reset")
    page.press(".chart", "+")
    assert get_visible_steps(page) == (2500, 7500)


def test_nothing_is_cut_off_on_phone(open_page):
    page = open_page(MODEL, PHONE)
    boxes = get_boxes(page, "td, .frame, .buffer, text, nav > *")
    assert [box for box in boxes if box["left"] < 0 or box["right"] > 390] == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_touch_drag_follows_finger(open_page):
    page = open_page(TRACE, PHONE)
    page.tap("#in")
    session, (x, y) = page.context.new_cdp_session(page), get_center(page, ".frame")
    distance = get_boxes(page, ".frame")[0]["width"] / 4
    for index in range(6):
        event = {"type": "touchMove" if index else "touchStart"}
        points = [{"x": x - distance * index / 5, "y": y}]
        session.send("Input.dispatchTouchEvent", {**event, "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function("Math.abs(document.querySelector('.step').textContent - 3750) < 50")
    page = open_page(replace(MODEL, tradeoff=()), PHONE)
    page.locator(".buffer").first.tap()
    assert page.text_content(".details pre").startswith("%a ")


@pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_cause_precedes_chart_and_tradeoff_points_have_labels(open_page, device):
    page = open_page(MODEL, device)
    assert get_boxes(page, ".cause")[0]["bottom"] <= get_boxes(page, ".chart")[0]["top"]
    assert "does not include inputs, results or weights" in page.inner_text("body")
    expected_labels = [point.flag or "the default" for point in MODEL.tradeoff]
    assert page.locator(".point-label").all_text_contents() == expected_labels
    for first, second in combinations(get_boxes(page, ".point-label"), 2):
        assert abs(first["top"] - second["top"]) >= 14
