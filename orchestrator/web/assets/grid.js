// The grid of tasks by samples, and its filters.

const GRID_TASKS = 50;
const GRID_SAMPLES = 100;
const CELL_KINDS = { good: ['✓', 'passed'], warn: ['◐', 'partial reward'], bad: ['✕', 'failed'], idle: ['?', 'unscored'] };

function gridQuery({ verdict, flag, task, order, offset, sample }) {
  const whole = (text) => Math.max(0, Number.parseInt(text, 10) || 0);
  return { verdict, flag, task, order, offset: whole(offset), limit: GRID_TASKS, sample: whole(sample), samples: GRID_SAMPLES };
}

function gridFilters(id, query, overview) {
  const set = (key) => (value) => go(link(['jobs', id], { ...query, offset: 0, sample: 0, [key]: value }));
  const options = (counts) => Object.entries(counts).map(([name, n]) => [name, `${name} (${count(n)})`]);
  return h('div', { class: 'filters' },
    choice('verdict', 'Verdict', query.verdict ?? '', [['', 'All'], ...options(overview.verdicts)], set('verdict')),
    choice('flag', 'Flag', query.flag ?? '', [['', 'All'], ['any', `Any flag (${count(overview.flagged)})`], ...options(overview.flags)], set('flag')),
    choice('order', 'Order', query.order ?? '', [['', 'As in the job'], ['lowest', 'Lowest reward'], ['highest', 'Highest reward']], set('order')),
    h('label', null, 'Task', h('input', { id: 'task', type: 'search', placeholder: 'part of an id', value: query.task, onchange: (event) => set('task')(event.target.value) })));
}

function cellTone({ reward, passed }) {
  if (reward == null) return 'idle';
  if (passed) return 'good';
  return reward > 0 ? 'warn' : 'bad';
}

function gridCell(id, cell, first) {
  const tone = cellTone(cell);
  const lacking = app.source.lacks?.(cell.rollout_id);
  const label = [`Sample ${cell.sample}: ${cell.verdict}`, cell.reward != null && `reward ${cell.reward}`, ...(cell.flags ?? []), lacking && 'not in this report'].filter(Boolean).join(', ');
  return h('a', {
    class: ['cell', tone, cell.flags && 'flagged', lacking && 'lacking'].filter(Boolean).join(' '),
    href: link(['jobs', id, 'rollouts', cell.rollout_id]), title: label, 'aria-label': label, tabindex: first ? 0 : -1,
  }, CELL_KINDS[tone][0]);
}

// Tab stops once in the grid, and the arrow keys move within it.
function moveInGrid(event) {
  const cell = event.target.closest('.cell');
  const step = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
  if (!cell || !step || event.altKey) return;
  event.preventDefault();
  const rows = Array.from(event.currentTarget.querySelectorAll('.cells'), (row) => [...row.querySelectorAll('.cell')]).filter((row) => row.length);
  const from = rows.findIndex((row) => row.includes(cell));
  const row = rows[from + step[0]];
  row?.[Math.min(row.length - 1, rows[from].indexOf(cell) + step[1])]?.focus();
}

function gridTable(id, query, grid) {
  const here = (change) => link(['jobs', id], { ...query, ...change });
  const { offset, sample } = gridQuery(query);
  if (!grid.tasks.length) return empty('No rollout matches', h('a', { href: link(['jobs', id]) }, 'Clear the filters'));
  const first = grid.tasks.find((task) => task.rollouts.length)?.rollouts[0];
  const rows = grid.tasks.map((task) => [
    h('span', { class: 'task' }, task.task_id), decimal(task.mean_reward), `${count(task.passed)}/${count(task.rows)}`,
    h('div', { class: 'cells' }, task.rollouts.map((cell) => gridCell(id, cell, cell === first)),
      task.next_sample > 0 && h('a', { class: 'more', href: here({ sample: task.next_sample }) }, 'more →')),
  ]);
  return [
    h('div', { class: 'grid', onkeydown: moveInGrid }, table(['Task', '#Mean', '#Passed', sample ? `Samples from ${count(sample)}` : 'Samples'], rows)),
    h('nav', { class: 'pages', 'aria-label': 'Pages' },
      h('span', { id: 'matches' }, `${count(offset + 1)} to ${count(offset + rows.length)} of ${counted(grid.matching_tasks, 'task')}, with ${counted(grid.matching_rollouts, 'rollout')}`),
      sample > 0 && h('a', { href: here({ sample: 0 }) }, '← First samples'),
      offset > 0 && h('a', { id: 'previous', href: here({ offset: Math.max(0, offset - GRID_TASKS) }) }, '← Previous'),
      offset + rows.length < grid.matching_tasks && h('a', { id: 'next', href: here({ offset: offset + GRID_TASKS }) }, 'Next →'),
      h('span', { class: 'legend' }, Object.entries(CELL_KINDS).map(([tone, [sign, meaning]]) => [h('i', { class: `key ${tone}` }, sign), meaning]),
        h('i', { class: 'key idle flagged' }), 'flagged')),
  ];
}
