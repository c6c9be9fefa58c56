// Draws the charts, as SVG.

const PLOT = { width: 380, height: 170, left: 42, right: 364, top: 10, bottom: 146 };

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => unit * step >= value);
}

// chart gives draw the functions that place a share of the width, and a value. Its ticks are [share, label].
function chart(label, most, ticks, draw) {
  const x = (share) => PLOT.left + share * (PLOT.right - PLOT.left);
  const y = (value) => PLOT.bottom - (value / most) * (PLOT.bottom - PLOT.top);
  return svg('svg', { class: 'chart', viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: 'img', 'aria-label': label },
    [0, most / 2, most].map((value) => [
      svg('line', { class: 'rule', x1: x(0), x2: x(1), y1: y(value), y2: y(value) }),
      svg('text', { x: x(0) - 6, y: y(value) + 4, 'text-anchor': 'end' }, brief(value)),
    ]),
    ticks.map(([share, text]) => svg('text', { x: x(share), y: PLOT.bottom + 17, 'text-anchor': share === 1 && text.length > 4 ? 'end' : 'middle' }, text)),
    draw(x, y));
}

function barChart(label, values, ticks, describe, most = roundUp(Math.max(...values) || 1)) {
  const share = 1 / values.length;
  return chart(label, most, ticks, (x, y) => values.map((value, i) => {
    const height = value && Math.max(1.5, y(0) - y(value));
    return svg('rect', { class: 'series0', x: x((i + 0.07) * share), width: x(0.86 * share) - x(0), y: y(0) - height, height, rx: 1 }, svg('title', null, describe(i)));
  }));
}

function rewardChart({ rewards, scored }) {
  if (!scored) return empty('No rollout has been scored');
  const at = (share) => brief(rewards.from * (1 - share) + rewards.to * share);
  const bins = rewards.counts.length;
  const describe = (i) => `${at(i / bins)} to ${at((i + 1) / bins)}: ${counted(rewards.counts[i], 'rollout')}`;
  const label = `Rollouts by reward. ${rewards.counts.flatMap((n, i) => (n ? describe(i) : [])).join('; ')}`;
  return barChart(label, rewards.counts, [0, 0.5, 1].map((share) => [share, at(share)]), describe);
}

function throughputChart({ ended }) {
  if (!ended.counts.length) return empty('No rollout has run');
  const span = ended.to - ended.from;
  const rates = ended.counts.map((n) => (n * 1000 * ended.counts.length) / span);
  return barChart(`Rollouts a second over ${duration(span)}, at most ${brief(Math.max(...rates))}`, rates,
    [[0, '0'], [0.5, duration(span / 2)], [1, duration(span)]], (i) => `${brief(rates[i])} a second, after ${duration((span * i) / rates.length)}`);
}

// passChart draws a line for each overview, with k on a logarithmic scale.
function passChart(...overviews) {
  const ks = [...new Set(overviews.flatMap((o) => o.pass_at_k.map((point) => point.k)))].sort((a, b) => a - b);
  if (!ks.length) return empty('No rollout has been scored');
  const share = (k) => (ks.length === 1 ? 0.5 : 0.05 + (0.9 * Math.log(k)) / Math.log(ks.at(-1)));
  const labelled = ks.reduceRight((kept, k) => (!kept.length || share(kept.at(-1)) - share(k) > 0.09 ? [...kept, k] : kept), []);
  const describe = (point) => `pass@${point.k} ${decimal(point.value)} ${interval(point)}`;
  const label = overviews.map((o) => o.pass_at_k.map(describe).join('; ')).join('. Against ');
  return chart(label, 1, labelled.map((k) => [share(k), brief(k)]), (x, y) => overviews.map((o, i) => {
    const place = (point) => x(share(point.k)) + 6 * (i - (overviews.length - 1) / 2);
    return svg('g', { class: `series${i}` },
      svg('polyline', { points: o.pass_at_k.map((point) => `${place(point)},${y(point.value)}`).join(' ') }),
      o.pass_at_k.map((point) => [
        point.low != null && svg('line', { class: 'whisker', x1: place(point), x2: place(point), y1: y(point.low), y2: y(point.high) }),
        svg('circle', { cx: place(point), cy: y(point.value), r: 3.5 }, svg('title', null, describe(point))),
      ]));
  }));
}
