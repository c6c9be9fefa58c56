// The pieces that several views use.

// link gives the address of a view. All state is in it, so any view can be shared.
function link(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/${path.map(encodeURIComponent).join('/')}${search && `?${search}`}`;
}

function card(title, ...children) {
  return h('section', { class: 'card' }, title && h('h2', null, title), children);
}

function empty(title, ...advice) {
  return h('div', { class: 'empty' }, h('strong', null, title), advice.length > 0 && h('p', null, advice));
}

function note(...text) {
  return h('p', { class: 'note' }, text);
}

const TONES = new Map(Object.entries({
  passed: 'good', finished: 'good', ready: 'good', allowed: 'good', created: 'good', running: 'busy', changed: 'busy',
  failed: 'bad', error: 'bad', refused: 'bad', denied: 'bad', deleted: 'bad', cancelled: 'idle', skipped: 'idle',
}));

function badge(word, tone = TONES.get(word) ?? 'warn') {
  return h('span', { class: `badge ${tone}` }, word);
}

function figure(label, value, detail) {
  return h('div', { class: 'figure' }, h('span', null, label), h('strong', null, value), h('small', null, detail));
}

// A heading that starts with # is that of a column of numbers.
function table(headings, rows) {
  const kind = (i) => headings[i].startsWith('#') && 'number';
  return h('div', { class: 'scroll' }, h('table', null,
    h('thead', null, h('tr', null, headings.map((heading, i) => h('th', { scope: 'col', class: kind(i) }, heading.replace(/^#/, ''))))),
    h('tbody', null, rows.map((row) => h('tr', null, row.map((cell, i) => h('td', { class: kind(i) }, cell)))))));
}

// meter takes its pieces as [tone, amount].
function meter(label, whole, pieces) {
  const done = pieces.reduce((sum, [, amount]) => sum + amount, 0);
  return h('div', { class: 'meter', role: 'progressbar', 'aria-label': label, 'aria-valuemax': whole, 'aria-valuenow': done },
    pieces.map(([tone, amount]) => h('i', { class: tone, style: { width: `${(100 * amount) / Math.max(1, whole)}%` } })));
}

function progress(job) {
  return meter('Rollouts done', job.rollouts, [['good', job.passed], ['bad', job.scored - job.passed], ['idle', job.rows - job.scored]]);
}

// choice takes its options as [value, label]. It keeps a value that a link gave, even if nothing has it.
function choice(id, label, value, options, onchoose) {
  const all = options.some(([option]) => option === value) ? options : [...options, [value, value]];
  return h('label', null, label, h('select', { id, onchange: (event) => onchoose(event.target.value) },
    all.map(([option, text]) => h('option', { value: option, selected: option === value }, plain(text)))));
}

function block(text) {
  return h('pre', { tabindex: 0 }, text);
}

function coverage(answer) {
  return [
    answer.pending_parts > 0 && note(`Still reading ${counted(answer.pending_parts, 'part')}. These figures leave them out.`),
    answer.left_out_parts > 0 && note(`This job is too large for the server's index, so these figures leave out ${counted(answer.left_out_parts, 'part')}. `,
      h('code', null, 'rollfarm results'), ' reads them all.'),
  ];
}
