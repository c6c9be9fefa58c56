// Turns numbers and times into words.

const NONE = '–';

function count(n) {
  return n.toLocaleString('en-US');
}

function counted(n, noun) {
  return `${count(n)} ${noun}${n === 1 ? '' : 's'}`;
}

function brief(n) {
  return n.toLocaleString('en-US', { notation: Math.abs(n) < 1e15 ? 'compact' : 'scientific', maximumSignificantDigits: 3 });
}

// A reward just short of 1, or just over 0, must not look like it.
function decimal(n) {
  if (n == null) return NONE;
  if (Math.abs(n) >= 1e6) return n.toExponential(2);
  let digits = 3;
  while (Number.isInteger(Number(n.toFixed(digits))) && Math.abs(Math.round(n) - n) > 1e-9) digits++;
  return n.toFixed(digits);
}

function signed(n) {
  return (n > 0 ? '+' : '') + decimal(n);
}

function percent(part, whole) {
  return whole ? `${((100 * part) / whole).toFixed(1)}%` : NONE;
}

function interval(estimate) {
  return estimate?.low == null ? '' : `95%: ${estimate.low.toFixed(3)} to ${estimate.high.toFixed(3)}`;
}

function duration(ms) {
  if (ms < 1000) return `${ms.toFixed(ms > 0 && ms < 10 ? 1 : 0)} ms`;
  if (ms < 120e3) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 7200e3 ? `${(ms / 60e3).toFixed(1)} min` : `${(ms / 3600e3).toFixed(1)} h`;
}

function bytes(n) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, n)) / 10));
  return `${(n / 1024 ** power).toFixed(power ? 1 : 0)} ${['B', 'KiB', 'MiB', 'GiB'][power]}`;
}

function moment(text) {
  const date = new Date(text);
  return date.getTime() > 0 ? date.toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'medium' }) : NONE;
}

function jobName(job) {
  return job.name || job.id;
}
