// The list of jobs, and that of workers.

const JOB_STATES = ['waiting', 'running', 'cancelling', 'finished', 'cancelled'];

async function jobsView({ query }) {
  const page = await app.source.jobs({ state: query.state, after: query.after, limit: 50 });
  const rows = page.jobs.map((job) => [
    [h('a', { href: link(['jobs', job.id]) }, jobName(job)), job.name && h('small', null, job.id)],
    [badge(job.state), job.reason && h('small', { class: 'reason' }, job.reason)],
    [progress(job), h('small', null, `${count(job.rows)} of ${count(job.rollouts)}`, job.running > 0 && `, ${count(job.running)} running`)],
    decimal(job.scored ? job.reward_sum / job.scored : null), percent(job.passed, job.scored), count(job.rows - job.scored), job.owner, moment(job.submitted),
  ]);
  const nothing = query.state ? empty(`No job is ${query.state}`) : empty('No jobs yet', 'Start one with ', h('code', null, 'rollfarm submit job.yaml'), '.');
  return {
    title: 'Jobs',
    live: true,
    body: [
      h('div', { class: 'heading' }, h('h1', null, 'Jobs'),
        choice('state', 'State', query.state ?? '', [['', 'All'], ...JOB_STATES.map((state) => [state, state])], (state) => go(link([], { state })))),
      card(null, rows.length ? table(['Job', 'State', 'Progress', '#Mean reward', '#Passed', '#Unscored', 'Owner', 'Submitted'], rows) : nothing),
      h('nav', { class: 'pages', 'aria-label': 'Pages' },
        query.after && h('a', { href: link([], { state: query.state }) }, '← Newest'),
        page.next && h('a', { href: link([], { state: query.state, after: page.next }) }, 'Older →')),
    ],
  };
}

async function workersView() {
  const { workers } = await app.source.workers();
  const sum = (key) => count(workers.reduce((total, worker) => total + worker[key], 0));
  const rows = workers.map((worker) => [
    [worker.name, h('small', null, worker.id)],
    [badge(worker.state), worker.last_fault && h('small', { class: 'reason' }, worker.last_fault)],
    [meter('Slots in use', worker.slots, [['busy', worker.running]]), h('small', null, `${worker.running} of ${worker.slots} in use`)],
    (worker.runtimes ?? []).map((runtime) => runtime.name + (runtime.emulated ? ' (emulated)' : '')).join(', '),
    moment(worker.joined),
  ]);
  return {
    title: 'Workers',
    live: true,
    body: [
      h('div', { class: 'heading' }, h('h1', null, 'Workers'), rows.length > 0 && h('span', { class: 'quiet' }, `${sum('running')} of ${sum('slots')} slots in use`)),
      card(null, rows.length ? table(['Worker', 'State', 'Slots', 'Runtimes', 'Joined'], rows)
        : empty('No workers', 'Jobs wait until one joins. Start one with ', h('code', null, 'rollfarm worker'), '.')),
    ],
  };
}
