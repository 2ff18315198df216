// Draws each `.plot` from its `data-chart`, and again whenever that or its width changes.

const number = new Intl.NumberFormat("en", { maximumFractionDigits: 6 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const drawn = new Map();

function seconds(value) {
  const [size, unit] = value >= 7200 ? [3600, "h"] : value >= 120 ? [60, "m"] : [1, "s"];
  return `${+(value / size).toFixed(1)}${unit}`;
}

// The stylesheet has the colours, for a light and a dark page.
function colour(element, tone) {
  const sample = Object.assign(document.createElement("span"), { className: `sample ${tone}` });
  const { color } = getComputedStyle(element.appendChild(sample));
  sample.remove();
  return color;
}

function draw(element) {
  const { labels, unit, series } = JSON.parse(element.dataset.chart);
  const isTime = unit === "seconds";
  const words = (value) => (isTime ? seconds(value) : `${number.format(value)} ${unit}`);
  // Each series is drawn up to the top of its part, the tallest first.
  let tops = labels.map(() => 0);
  const stacked = series.map((each) => (tops = tops.map((top, i) => top + (each.values[i] ?? 0))));
  const grid = { stroke: colour(element, "rule"), width: 1 };
  const axis = { stroke: colour(element, "muted"), font: "11px system-ui", ticks: { show: false } };
  const options = {
    width: element.clientWidth,
    height: element.closest(".thirds") ? 140 : 200,
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    scales: {
      x: { time: false, range: [-0.5, labels.length - 0.5] },
      y: { range: (_, least, most) => [0, (most || 1) * 1.05] },
    },
    axes: [
      {
        ...axis,
        grid: { show: false },
        size: 24,
        space: 52,
        incrs: [1, 2, 3, 4, 6, 7, 14, 30, 60, 90, 180, 365],
        values: (_, ticks) => ticks.map((i) => labels[i]?.replace(/^\d{4}-/, "") ?? ""),
      },
      { ...axis, grid, size: 46, space: 22, values: (_, ticks) => ticks.map(isTime ? seconds : short.format) },
    ],
    // With the pointer elsewhere, the legend shows the last bar.
    series: [
      { label: " ", value: (...at) => labels[at[3] ?? labels.length - 1] },
      ...series.toReversed().map(({ name, tone, values }) => ({
        label: name,
        fill: colour(element, tone),
        width: 0,
        points: { show: false },
        paths: uPlot.paths.bars({ size: [0.8, 48] }),
        value(...at) {
          const value = values[at[3] ?? labels.length - 1];
          return value === null ? "none" : words(value);
        },
      })),
    ],
  };
  const old = drawn.get(element)?.plot;
  const { left, top } = old?.cursor ?? {};
  old?.destroy();
  const plot = new uPlot(options, [labels.map((_, i) => i), ...stacked.toReversed()], element);
  if (left >= 0) queueMicrotask(() => plot.setCursor({ left, top }));
  drawn.set(element, { plot, from: element.dataset.chart, width: element.clientWidth });
}

function drawAll() {
  for (const [element, { plot }] of drawn) {
    if (!element.isConnected && drawn.delete(element)) plot.destroy();
  }
  for (const element of document.querySelectorAll(".plot")) {
    const { from, width } = drawn.get(element) ?? {};
    if (from !== element.dataset.chart || width !== element.clientWidth) draw(element);
  }
}

addEventListener("keydown", ({ key, target }) => {
  const [plot, step] = [drawn.get(target)?.plot, { ArrowLeft: -1, ArrowRight: 1 }[key]];
  if (!plot || !step) return;
  const last = plot.data[0].length - 1;
  const index = Math.max(0, Math.min(last, (plot.cursor.idx ?? last) + step));
  plot.setCursor({ left: plot.valToPos(index, "x"), top: 1 });
});
addEventListener("resize", drawAll);
addEventListener("refreshed", drawAll);
drawAll();
