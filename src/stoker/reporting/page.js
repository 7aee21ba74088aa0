// Draws the data that charts.py put in the page.
"use strict";

const { runs, charts, colours } = JSON.parse(document.getElementById("data").textContent);
const controls = document.querySelector(".controls");
const several = runs.length > 1;
const GRID = "#edf0f4", MUTED = "#667085", ALARM = "#c0330a", VALIDATION = "#e69f00";
const CONFIG = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
};

function extent(values) {
  return values.reduce(([low, high], v) => (v === null ? [low, high] : [Math.min(low, v), Math.max(high, v)]), [Infinity, -Infinity]);
}

function chosenAxis() {
  const name = controls ? controls.elements.axis.value : "step";
  if (name !== "time") return { title: name, of: (x) => x[name] };
  const longest = extent(charts.flatMap((chart) => chart.curves.map((curve) => curve.x.time.at(-1))))[1];
  const [title, seconds] = longest > 7200 ? ["hours", 3600] : longest > 300 ? ["minutes", 60] : ["seconds", 1];
  return { title, of: (x) => x.time.map((time) => time / seconds) };
}

function layout(axis, yaxis) {
  const shared = { gridcolor: GRID, zeroline: false, automargin: true, exponentformat: "SI", ticklabelstandoff: 3 };
  return {
    margin: { l: 44, r: 8, t: 8, b: 34 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: MUTED },
    xaxis: { ...shared, title: { text: axis.title, standoff: 4 } },
    yaxis: { ...shared, ...yaxis },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    hoverlabel: { namelength: -1 },
    showlegend: false,
  };
}

function curveTrace(curve, place, axis) {
  const run = runs[curve.run], isValidation = curve.style === "validation", isRaw = curve.style === "raw";
  const color = curve.source ? colours[place % colours.length] : isValidation && !several ? VALIDATION : run.colour;
  const part = isValidation ? "validation" : curve.style === "trend" ? "training (running median)" : "training";
  return {
    x: axis.of(curve.x),
    y: curve.y,
    name: curve.source ?? (several ? run.name + (isValidation ? ", validation" : "") : part),
    legendgroup: curve.source ?? `${curve.run} ${isValidation}`,
    showlegend: !isRaw,
    mode: (isValidation && curve.y.length <= 60) || curve.y.length === 1 ? "lines+markers" : "lines",
    opacity: isRaw ? 0.4 : 1,
    line: { color, width: isRaw ? 1 : 1.8, dash: isValidation && several ? "dot" : "solid" },
    marker: { size: 7, color, line: { color: "white", width: 1 } },
    hoverinfo: curve.style === "trend" ? "skip" : "x+y+name",
  };
}

// Events stand along the top edge, on an axis of their own, so that they stay in view at any zoom.
function markTrace(run, axis) {
  const { x, kind, text } = run.marks, isBad = (name) => ["spike", "rollback", "failure"].includes(name);
  return {
    x: axis.of(x),
    y: kind.map(() => 0.97),
    yaxis: "y2",
    text,
    name: several ? `${run.name}, events` : "events",
    mode: "markers",
    marker: {
      size: 9,
      symbol: kind.map((name) => (isBad(name) ? "triangle-down" : "diamond-open")),
      color: several ? run.colour : kind.map((name) => (isBad(name) ? ALARM : MUTED)),
    },
    showlegend: !several,
    hoverinfo: "text",
  };
}

// The step that the scores, samples and classes are of.
function shownStep(x, isNamed) {
  const line = { color: MUTED, width: 1, dash: "dot" };
  return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line, layer: "below", showlegend: isNamed, name: "scores" };
}

function drawCurves(element, axis) {
  const chart = charts[element.dataset.chart], isMain = element.dataset.chart === "0";
  const [low, high] = extent(chart.curves.flatMap((curve) => curve.y));
  const isWide = ["grad_norm", "perplexity"].includes(chart.quantity) && low > 0 && high > 10 * low;
  const isLog = chart.quantity === "loss" ? controls.elements.log.checked : isWide;
  const view = layout(axis, { type: isLog ? "log" : "linear", exponentformat: Math.max(high, -low) < 1000 ? "e" : "SI" });
  if (isLog) Object.assign(view.yaxis, { minorloglabels: "complete", dtick: high > 5 * low && high < 300 * low ? "D2" : undefined });
  // Left alone, plotly spreads a score that stays at 0 from -1 to 1, and ticks a short run at half steps.
  if (!isLog && low === 0 && high === 0) view.yaxis.rangemode = "nonnegative";
  if (axis.title === "step" && extent(chart.curves.flatMap((curve) => curve.x.step))[1] <= 10) view.xaxis.dtick = 1;
  const traces = chart.curves.map((curve, place) => curveTrace(curve, place, axis));
  const last = chart.curves.at(-1);
  view.showlegend = isMain || Boolean(!several && (chart.curves.length > 1 || last.source) && last.style === "validation");
  if (!several && last.style === "validation") view.shapes = axis.of(runs[0].shown_at).map((x) => shownStep(x, isMain));
  if (isMain) {
    traces.push(...runs.filter((run) => run.marks.kind.length).map((run) => markTrace(run, axis)));
    view.yaxis2 = { overlaying: "y", range: [0, 1], fixedrange: true, visible: false };
  }
  return Plotly.react(element, traces, view, CONFIG);
}

// Like maps share a scale over all runs, so that their colours can be compared.
function colouring(map) {
  const values = runs.flatMap((run) => run.maps.filter((other) => other.title === map.title).flatMap((other) => other.z.flat()));
  if (map.signed) {
    const reach = extent(values.map(Math.abs))[1] || 1;
    return { z: map.z, zmin: -reach, zmax: reach, colorscale: [[0, "#b8430b"], [0.5, "#f7f7f7"], [1, "#065a8c"]] };
  }
  const log = (value) => (value > 0 ? Math.log10(value) : null);
  // Neither the first steps nor a learning rate that decays to nothing may use up the whole scale.
  const logs = values.map(log).filter((value) => value !== null).sort((a, b) => a - b);
  const low = logs[Math.floor(logs.length * 0.03)] ?? 0, high = Math.max(logs[Math.floor(logs.length * 0.99)] ?? 0, low + 0.1);
  const tickvals = [0, 1, 2, 3].map((third) => low + ((high - low) * third) / 3);
  const ticktext = tickvals.map((tick) => (tick < -3 ? (10 ** tick).toExponential(1) : `${+(10 ** tick).toPrecision(2)}`));
  return { z: map.z.map((row) => row.map(log)), zmin: low, zmax: high, colorscale: "Viridis", colorbar: { tickvals, ticktext } };
}

function drawMap(element, axis) {
  const map = runs[element.dataset.run].maps[element.dataset.map], colours = colouring(map);
  const trace = {
    ...colours,
    type: "heatmap",
    x: axis.of(map.x),
    y: map.blocks,
    text: map.z.map((row, block) => row.map((value, column) => `${map.names[block]}<br>step ${map.x.step[column]}: ${value}`)),
    hoverinfo: "text",
    hoverongaps: false,
    colorbar: { thickness: 8, outlinewidth: 0, xpad: 4, ...colours.colorbar },
  };
  const view = layout(axis, { title: { text: "block", standoff: 4 }, dtick: Math.ceil(map.blocks.length / 8), showgrid: false });
  return Plotly.react(element, [trace], view, CONFIG);
}

async function draw() {
  const axis = chosenAxis();
  for (const element of document.querySelectorAll(".plot")) {
    await ("chart" in element.dataset ? drawCurves : drawMap)(element, axis);
  }
  document.body.dataset.drawn = controls ? controls.elements.axis.value : "step";
}

controls?.addEventListener("change", draw);
draw();
