"use strict";
const MAX_ZOOM = 100000;
const CLICK_TOLERANCE_PIXELS = 5;
const [searchBox, matchCount, tooltip] = ["search", "matches", "tooltip"].map((id) => document.getElementById(id));

// Each buffer's details move out of its <title>, or the browser would show a second tooltip.
const detailsByBuffer = new Map();
for (const buffer of document.querySelectorAll(".buffer")) {
  detailsByBuffer.set(buffer, buffer.textContent);
  buffer.replaceChildren();
}

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

function formatBytes(count) {
  const power = clamp(Math.floor(Math.log2(count) / 10), 0, 4);
  return `${Number((count / 1024 ** power).toPrecision(4))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// Returns the element of `items` that is `step` after `current`, wrapping around at both ends.
function getNeighbor(items, current, step) {
  const index = items.indexOf(current);
  return items.at(index < 0 ? Math.min(step, 0) : (index + step) % items.length);
}

class Chart {
  constructor(element) {
    this.element = element;
    this.plot = element.querySelector(".plot");
    this.panel = element.nextElementSibling;
    const { width, height } = this.plot.viewBox.baseVal;
    this.fullView = this.view = { x: 0, y: 0, width, height };
    this.pointers = new Map();
    // A copy of the selected buffer, drawn last so that no neighbor covers its outline.
    this.outline = this.plot.appendChild(document.createElementNS(this.plot.namespaceURI, "path"));
    this.outline.classList.add("selection");

    const surface = element.querySelector(".plan");
    surface.addEventListener("wheel", (event) => this.handleWheel(event), { passive: false });
    surface.addEventListener("pointerdown", (event) => this.handlePointerDown(event));
    surface.addEventListener("pointermove", (event) => this.handlePointerMove(event));
    surface.addEventListener("pointerup", (event) => this.handlePointerUp(event));
    surface.addEventListener("pointercancel", (event) => this.pointers.delete(event.pointerId));
    surface.addEventListener("dblclick", () => this.setView(this.fullView));
    element.addEventListener("keydown", (event) => this.handleKey(event));
    this.panel.querySelector("button").addEventListener("click", () => this.copyDetails());
  }

  getFrame() {
    return this.element.querySelector(".frame").getBoundingClientRect();
  }

  setView(requested) {
    const { fullView } = this;
    const width = clamp(requested.width, fullView.width / MAX_ZOOM, fullView.width);
    const height = clamp(requested.height, fullView.height / MAX_ZOOM, fullView.height);
    const x = clamp(requested.x, 0, fullView.width - width);
    const y = clamp(requested.y, 0, fullView.height - height);
    this.view = { x, y, width, height };
    this.plot.setAttribute("viewBox", `${x} ${y} ${width} ${height}`);
    // A vertical swipe scrolls the page, unless there are offsets to move through.
    this.element.classList.toggle("zoomed-offsets", height < fullView.height);
    const { start, steps, bytes } = this.plot.dataset;
    this.setTicks(".step", (share) => Number(start) + Math.floor((steps * (x + share * width)) / fullView.width));
    // At a high zoom, rounded offsets would all be equal.
    const format = height < fullView.height / 100 ? String : formatBytes;
    this.setTicks(".address", (share) =>
      format(Math.max(0, Math.floor(bytes * (1 - (y + (1 - share) * height) / fullView.height)))),
    );
  }

  setTicks(selector, formatTick) {
    const ticks = this.element.querySelectorAll(selector);
    ticks.forEach((tick, index) => (tick.textContent = formatTick(index / (ticks.length - 1))));
  }

  // Multiplies the visible extent of `axis` by `factor`, around the point at `share` of the frame.
  zoom(axis, factor, share = 0.5) {
    const extent = axis === "x" ? "width" : "height";
    const size = clamp(this.view[extent] * factor, this.fullView[extent] / MAX_ZOOM, this.fullView[extent]);
    this.setView({ ...this.view, [extent]: size, [axis]: this.view[axis] + share * (this.view[extent] - size) });
  }

  // Moves the view by shares of its own width and height.
  pan(shareX, shareY) {
    const { view } = this;
    this.setView({ ...view, x: view.x + shareX * view.width, y: view.y + shareY * view.height });
  }

  handleWheel(event) {
    if (!(event.ctrlKey || event.metaKey || event.shiftKey)) return; // the page scrolls
    event.preventDefault();
    const frame = this.getFrame();
    const factor = Math.exp(clamp((event.deltaY || event.deltaX) / 300, -1, 1));
    if (event.shiftKey) this.zoom("y", factor, (event.clientY - frame.top) / frame.height);
    else this.zoom("x", factor, (event.clientX - frame.left) / frame.width);
  }

  handlePointerDown(event) {
    if (event.button !== 0) return;
    const distance = this.pointers.size ? Infinity : 0; // a second finger is no click
    this.pointers.forEach((pointer) => (pointer.distance = Infinity));
    this.pointers.set(event.pointerId, { x: event.clientX, y: event.clientY, target: event.target, distance });
    event.currentTarget.setPointerCapture(event.pointerId);
  }

  handlePointerMove(event) {
    const pointer = this.pointers.get(event.pointerId);
    if (!pointer) return;
    const frame = this.getFrame();
    const { clientX: x, clientY: y } = event;
    const anchor = [...this.pointers.values()].find((other) => other !== pointer);
    if (anchor) {
      // Each axis follows the spread of the two fingers along it.
      const getFactor = (before, after) => Math.max(Math.abs(before), 40) / Math.max(Math.abs(after), 40);
      this.zoom("x", getFactor(pointer.x - anchor.x, x - anchor.x), (anchor.x - frame.left) / frame.width);
      this.zoom("y", getFactor(pointer.y - anchor.y, y - anchor.y), (anchor.y - frame.top) / frame.height);
    } else {
      this.pan((pointer.x - x) / frame.width, (pointer.y - y) / frame.height);
    }
    Object.assign(pointer, { x, y, distance: pointer.distance + Math.hypot(pointer.x - x, pointer.y - y) });
  }

  handlePointerUp(event) {
    const pointer = this.pointers.get(event.pointerId);
    this.pointers.delete(event.pointerId);
    if (pointer?.distance < CLICK_TOLERANCE_PIXELS) this.select(pointer.target);
  }

  handleKey(event) {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const action =
      event.ctrlKey || event.metaKey
        ? this.selected && { c: () => this.copyDetails() }[key]
        : {
            ArrowLeft: () => this.pan(-0.2, 0),
            ArrowRight: () => this.pan(0.2, 0),
            ArrowUp: () => this.pan(0, -0.2),
            ArrowDown: () => this.pan(0, 0.2),
            "+": () => this.zoom("x", 0.5),
            "-": () => this.zoom("x", 2),
            PageUp: () => this.zoom("y", 0.5),
            PageDown: () => this.zoom("y", 2),
            n: () => this.selectNeighbor(1),
            p: () => this.selectNeighbor(-1),
            Escape: () => this.select(null),
          }[key];
    if (!action || event.altKey) return;
    event.preventDefault();
    action();
  }

  // Outlines `buffer` and shows its details. Any other element clears the selection.
  select(buffer) {
    this.selected = detailsByBuffer.has(buffer) ? buffer : null;
    this.outline.setAttribute("d", this.selected?.getAttribute("d") ?? "");
    this.panel.hidden = !this.selected;
    this.panel.querySelector("pre").textContent = detailsByBuffer.get(buffer) ?? "";
  }

  // Steps through the matches of the search, or else through all buffers.
  selectNeighbor(step) {
    const buffers = [...this.plot.querySelectorAll(searchBox.value.trim() ? ".match" : ".buffer")];
    if (!buffers.length) return;
    this.select(getNeighbor(buffers, this.selected, step));
    this.centerSelection(this.view.width, this.view.height);
  }

  centerSelection(width, height) {
    const box = this.selected.getBBox();
    this.setView({ x: box.x + (box.width - width) / 2, y: box.y + (box.height - height) / 2, width, height });
  }

  // Selects `buffer`, zooms until it fills a third of each axis, and scrolls it into view.
  reveal(buffer) {
    this.select(buffer);
    const box = buffer.getBBox();
    const getExtent = (name) => Math.max(3 * box[name], this.fullView[name] / MAX_ZOOM);
    this.centerSelection(getExtent("width"), getExtent("height"));
    this.panel.scrollIntoView({ block: "nearest" });
    this.element.scrollIntoView({ block: "nearest" });
  }

  copyDetails() {
    const text = this.panel.querySelector("pre");
    getSelection().selectAllChildren(text);
    navigator.clipboard?.writeText(text.textContent); // absent over plain HTTP
  }
}

const charts = [...document.querySelectorAll(".chart")].map((element) => new Chart(element));
for (const [id, action] of [
  ["reset", (chart) => chart.setView(chart.fullView)],
  ["in", (chart) => chart.zoom("x", 0.5)],
  ["out", (chart) => chart.zoom("x", 2)],
]) {
  document.getElementById(id).addEventListener("click", () => charts.forEach(action));
}

// `names` are the buffer's own, with and without its `%`, and those of its layers.
const searchIndex = [...detailsByBuffer].map(([buffer, details]) => {
  const [name, ...layerNames] = buffer.dataset.names.toLowerCase().split("\n");
  const text = [details, details.replaceAll(",", ""), ...layerNames].join("\n").toLowerCase();
  return { buffer, text, names: [name, name.replace(/^%/, ""), ...layerNames] };
});
let matches = [];

// A whole name matches only its own buffers. Quotes require that, and a trailing * turns it off.
function updateMatches() {
  const query = searchBox.value.trim().toLowerCase();
  const quoted = query.match(/^"(.*)"$/)?.[1];
  const exact = searchIndex.filter(({ names }) => names.includes(quoted ?? query));
  const partial = searchIndex.filter(({ text }) => !quoted && text.includes(query.replace(/\*$/, "")));
  matches = query ? (exact.length ? exact : partial).map(({ buffer }) => buffer) : [];
  const matchSet = new Set(matches);
  for (const { buffer } of searchIndex) buffer.classList.toggle("match", matchSet.has(buffer));
  document.body.classList.toggle("searching", query !== "");
  const hint = partial.length > matches.length ? ` (add * for all ${partial.length} that contain it)` : "";
  matchCount.textContent = query ? `${matches.length} of ${searchIndex.length} buffers${hint}` : "";
}

searchBox.addEventListener("input", updateMatches);
searchBox.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !matches.length) return;
  const current = charts.map((chart) => chart.selected).find((buffer) => matches.includes(buffer));
  const buffer = getNeighbor(matches, current, event.shiftKey ? -1 : 1);
  charts.forEach((chart) => chart.select(null));
  charts.find((chart) => chart.plot.contains(buffer)).reveal(buffer);
});

document.addEventListener("pointermove", (event) => {
  tooltip.hidden = event.pointerType === "touch" || !detailsByBuffer.has(event.target);
  if (tooltip.hidden) return;
  tooltip.textContent = detailsByBuffer.get(event.target);
  const getOffset = (position, size, limit) =>
    `${clamp(position + size + 24 < limit ? position + 14 : position - size - 14, 0, Math.max(limit - size, 0))}px`;
  tooltip.style.left = getOffset(event.clientX, tooltip.offsetWidth, innerWidth);
  tooltip.style.top = getOffset(event.clientY, tooltip.offsetHeight, innerHeight);
});
for (const type of ["keydown", "scroll", "pointerdown"]) {
  document.addEventListener(type, () => (tooltip.hidden = true));
}
document.documentElement.addEventListener("pointerleave", () => (tooltip.hidden = true));
