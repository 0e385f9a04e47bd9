// The pool map, the filter of misjudged clips, and printing. User-supplied text is inserted only as text nodes, never as markup.
"use strict";

// Okabe and Ito's palette; the first two are bona fide and spoof, as in every other figure.
const PALETTE = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#b3a700"];
const CLASS_COLOURS = new Map([["bonafide", 0], ["spoof", 1], ["doubtful", 3], ["unusable", 2]]);
const EMPTY_COLOUR = "#c3c8cf", OTHER_COLOUR = "#39414e";
const SEQUENTIAL_STOPS = ["#fde725", "#21918c", "#440154"], SCORE_STOPS = [PALETTE[1], "#d9d4cf", PALETTE[0]];
// Layout, in the units of the SVG viewBox.
const WIDTH = 480, HEIGHT = 400, MARGIN = 12, AXIS_MARGIN = 58, CLICK_RADIUS = 20;

function appendElement(parent, tag, attributes = {}, text = "") {
  const child = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return child;
}

const sortAscending = numbers => [...numbers].sort((a, b) => a - b);
const formatNumber = number => String(Number(number.toPrecision(3)));

// Interpolates between three colour `stops` at `fraction`, from 0 to 1.
function interpolateColour(stops, fraction) {
  const position = 2 * Math.min(Math.max(fraction, 0), 1), first = position < 1 ? 0 : 1;
  const channel = (colour, index) => parseInt(colour.substr(1 + 2 * index, 2), 16);
  const mixChannel = index => channel(stops[first], index) * (1 + first - position) + channel(stops[first + 1], index) * (position - first);
  return `rgb(${[0, 1, 2].map(index => Math.round(mixChannel(index)))})`;
}

function createScoreScheme(scores, threshold) {
  const distances = sortAscending(scores.map(score => Math.abs(score - threshold)));
  const halfRange = distances[Math.floor(0.8 * distances.length)] || 1;
  return {
    getColour: score => interpolateColour(SCORE_STOPS, 0.5 + (score - threshold) / (2 * halfRange)),
    legend: [`${formatNumber(threshold - halfRange)}: spoof`, `${formatNumber(threshold)}: threshold`, `${formatNumber(threshold + halfRange)}: bona fide`]
      .map((text, index) => [SCORE_STOPS[index], text]),
  };
}

// Colours numbers and dates by rank, so that an outlier cannot compress the range.
function createRankScheme(sorted) {
  const rankFractions = new Map(sorted.map((value, index) => [value, index / (sorted.length - 1)]));
  return {
    getColour: value => interpolateColour(SEQUENTIAL_STOPS, rankFractions.get(value)),
    legend: SEQUENTIAL_STOPS.map((colour, index) => [colour, sorted[Math.round(index * (sorted.length - 1) / 2)]]),
  };
}

function createCategoryScheme(values, counts) {
  const mostFrequent = [...values].sort((a, b) => counts.get(b) - counts.get(a)).slice(0, PALETTE.length);
  const shown = values.filter(value => mostFrequent.includes(value));
  const areClasses = shown.every(value => CLASS_COLOURS.has(value));
  const colours = new Map(shown.map((value, index) => [value, PALETTE[areClasses ? CLASS_COLOURS.get(value) : index]]));
  const legend = shown.map(value => [colours.get(value), `${value} (${counts.get(value)})`]);
  if (values.length > shown.length) legend.push([OTHER_COLOUR, `${values.length - shown.length} other values`]);
  return {getColour: value => colours.get(value) ?? OTHER_COLOUR, legend};
}

function createColumnScheme(cells) {
  const counts = new Map();
  for (const cell of cells) if (cell !== "") counts.set(cell, (counts.get(cell) ?? 0) + 1);
  const values = [...counts.keys()], areNumbers = values.every(value => Number.isFinite(Number(value)));
  const sorted = areNumbers ? sortAscending(values) : values.sort();
  const isOrdered = areNumbers || values.every(value => /^\d{4}-\d\d-\d\d/.test(value));
  return isOrdered && values.length > PALETTE.length ? createRankScheme(sorted) : createCategoryScheme(sorted, counts);
}

// Returns a function from number to position. The lowest `trim` fraction of `numbers` is clamped to `from`.
function createScale(numbers, from, to, trim = 0) {
  const sorted = sortAscending(numbers), low = sorted[Math.floor(trim * sorted.length)], high = sorted.at(-1);
  const position = number => from + (to - from) * (high > low ? Math.max(number - low, 0) / (high - low) : 0.5);
  return Object.assign(position, {low, high, ticks: high > low ? computeTicks(low, high) : [low]});
}

function computeTicks(low, high) {
  const roughStep = (high - low) / 6, unit = 10 ** Math.floor(Math.log10(roughStep));
  const step = unit * [1, 2, 5, 10].find(multiple => unit * multiple >= roughStep), first = Math.ceil(low / step);
  return Array.from({length: Math.floor(high / step) - first + 1}, (_, index) => (first + index) * step);
}

function drawAxes(svg, x, y, pool) {
  const baseline = HEIGHT - AXIS_MARGIN + MARGIN;
  appendElement(svg, "path", {class: "axis", d: `M${AXIS_MARGIN} 0V${baseline}H${WIDTH}`});
  for (const tick of x.ticks) appendElement(svg, "text", {x: x(tick), y: baseline + 16, "text-anchor": "middle"}, formatNumber(tick));
  for (const tick of y.ticks) appendElement(svg, "text", {x: AXIS_MARGIN - 4, y: y(tick) + 4, "text-anchor": "end"}, formatNumber(tick));
  appendElement(svg, "text", {x: (WIDTH + AXIS_MARGIN) / 2, y: HEIGHT - 4, "text-anchor": "middle"}, "Score");
  appendElement(svg, "text", {transform: `translate(11 ${baseline / 2}) rotate(-90)`, "text-anchor": "middle"}, `Confidence (${pool.estimator})`);
  if (x.low < pool.threshold && pool.threshold < x.high) appendElement(svg, "path", {class: "axis threshold", d: `M${x(pool.threshold)} 0V${baseline}`});
}

// Draws a dot for each trial. A click selects the nearest dot within CLICK_RADIUS, for touch screens.
function drawDots(svg, xs, ys, names, onSelect) {
  const layer = appendElement(svg, "g");
  const dots = xs.map((cx, row) => appendElement(layer, "circle", {cx, cy: ys[row], r: 3.4}));
  dots.forEach((dot, row) => appendElement(dot, "title", {}, names[row]));
  svg.addEventListener("click", event => {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const distances = xs.map((x, row) => Math.hypot(x - point.x, ys[row] - point.y));
    const nearest = dots.includes(event.target) ? dots.indexOf(event.target) : distances.indexOf(Math.min(...distances));
    if (dots.includes(event.target) || distances[nearest] < CLICK_RADIUS) onSelect(nearest);
  });
  return dots;
}

function drawMap(pool) {
  const [embeddings, confidences, menu, legend, playing] =
    ["embeddings", "confidences", "colour-by", "map-legend", "playing"].map(id => document.getElementById(id));
  const columns = new Map(pool.columns), scores = columns.get("score"), confidence = columns.get("confidence");
  const x = createScale(scores, AXIS_MARGIN + MARGIN, WIDTH - 2 * MARGIN), y = createScale(confidence, HEIGHT - AXIS_MARGIN, MARGIN, 0.005);
  drawAxes(confidences, x, y, pool);
  const layers = [
    drawDots(embeddings, pool.x.map(createScale(pool.x, MARGIN, WIDTH - MARGIN)), pool.y.map(createScale(pool.y, MARGIN, HEIGHT - MARGIN)), pool.names, playTrial),
    drawDots(confidences, scores.map(x), confidence.map(y), pool.names, playTrial),
  ];

  function playTrial(selectedRow) {
    for (const dots of layers) dots.forEach((dot, row) => dot.classList.toggle("selected", row === selectedRow));
    const [caption, player] = playing.children;
    const cells = pool.columns.filter(([, values]) => values[selectedRow] !== "").map(([name, values]) => `${name} ${values[selectedRow]}`);
    caption.replaceChildren();
    appendElement(caption, "b", {}, pool.names[selectedRow]);
    appendElement(caption, "span", {class: "note"}, ` ${cells.join(" · ")}${pool.excerpts[selectedRow] ? "" : " · its audio is missing"}`);
    playing.hidden = false;
    player.src = `data:audio/mpeg;base64,${pool.excerpts[selectedRow]}`;
    player.play().catch(() => {});  // Rejects if another click interrupts it.
  }

  function applyColours() {
    const cells = columns.get(menu.value);
    const scheme = menu.value === "score" ? createScoreScheme(cells, pool.threshold) : createColumnScheme(cells);
    for (const dots of layers) dots.forEach((dot, row) => {
      dot.setAttribute("fill", cells[row] === "" ? EMPTY_COLOUR : scheme.getColour(cells[row]));
      if (cells[row] !== "") dot.parentNode.append(dot);  // Draw it above the dots that have no value.
    });
    legend.replaceChildren();
    for (const [colour, text] of [...scheme.legend, ...(cells.includes("") ? [[EMPTY_COLOUR, "none"]] : [])]) {
      const entry = appendElement(legend, "li");
      appendElement(entry, "span", {style: `color: ${colour}`}, "● ");
      entry.append(text);
    }
  }

  for (const name of columns.keys()) menu.add(new Option(name, name));
  menu.addEventListener("change", applyColours);
  applyColours();
}

const mapData = document.getElementById("map-data");
if (mapData) drawMap(JSON.parse(mapData.textContent));

// A link to a list of misjudged clips shows those in its `data-clips`, or all of them if it has none.
for (const link of document.querySelectorAll("a[href^='#mistakes-']")) link.addEventListener("click", () => {
  const list = document.querySelector(link.hash), filter = list.querySelector(".filter");
  const clips = [...list.querySelectorAll(".clip")], indices = JSON.parse(link.dataset.clips ?? "null");
  clips.forEach((clip, index) => clip.classList.toggle("filtered", Boolean(indices) && !indices.includes(index)));
  list.closest("details").open = clips[indices?.[0] ?? 0].open = true;
  filter.hidden = !indices;
  filter.firstChild.textContent = link.dataset.caption ?? "";
});

// Only one player sounds at a time. The `play` event does not bubble, so it is captured.
document.addEventListener("play", event => {
  for (const player of document.querySelectorAll("audio")) if (player !== event.target) player.pause();
}, true);

// Collapsed sections are expanded while printing.
const expandedSections = [];
addEventListener("beforeprint", () => {
  expandedSections.push(...document.querySelectorAll("details:not([open])"));
  for (const section of expandedSections) section.open = true;
});
addEventListener("afterprint", () => {
  for (const section of expandedSections.splice(0)) section.open = false;
});
