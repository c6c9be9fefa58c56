// Two jobs side by side.

function changesCard(title, changes, all, ids) {
  const rows = changes.map((change) => [
    [h('span', { class: 'task' }, change.task_id), change.flipped && badge('flipped')],
    ...[change.a, change.b].map((mean, i) => h('a', { href: link(['jobs', ids[i]], { task: change.task_id }) }, decimal(mean))),
    signed(change.b - change.a),
  ]);
  return card(`${title}: ${counted(all, 'task')}`, all > rows.length && h('p', { class: 'quiet' }, `These ${rows.length} changed most.`),
    rows.length ? table(['Task', '#A', '#B', '#Change'], rows) : empty('None'));
}

function comparison(jobs, overviews, pair) {
  const ids = jobs.map((job) => job.id);
  const side = (i) => h('a', { class: `side${i}`, href: link(['jobs', ids[i]]) }, `${'AB'[i]}: ${jobName(jobs[i])}`);
  return [
    coverage(pair),
    !jobs.every(hasEnded) && note('One of these jobs has not finished. Quick rollouts come first, so its rows so far are no fair sample.'),
    pair.tasks === 0 ? card(null, empty('No task is scored in both jobs', 'Compare runs of the same tasks.')) : h('div', { class: 'figures' },
      figure('Mean reward of A', decimal(pair.a.value), interval(pair.a)), figure('Mean reward of B', decimal(pair.b.value), interval(pair.b)),
      figure('B minus A', signed(pair.difference.value), interval(pair.difference)),
      figure('Tasks scored in both', count(pair.tasks), `${count(pair.other_tasks)} left out`)),
    h('div', { class: 'columns' },
      overviews.map((overview, i) => h('section', { class: `card chart${i}` }, h('h2', null, side(i), 'by reward'), rewardChart(overview))),
      card(['pass@k, each on all its tasks'], passChart(...overviews))),
    pair.tasks > 0 && h('div', { class: 'columns' },
      changesCard('Better in B', pair.better, pair.better_tasks, ids), changesCard('Worse in B', pair.worse, pair.worse_tasks, ids)),
  ];
}

async function compareView({ query: { a = '', b = '' } }) {
  const listed = (await app.source.jobs({ limit: 200 })).jobs;
  const options = [['', 'Choose a job'], ...listed.map((job) => [job.id, job.name ? `${job.name} (${job.id})` : job.id])];
  const heading = h('div', { class: 'heading' }, h('h1', null, 'Compare'),
    choice('a', 'A', a, options, (id) => go(link(['compare'], { a: id, b }))), choice('b', 'B', b, options, (id) => go(link(['compare'], { a, b: id }))));
  if (!a || !b) return { title: 'Compare', body: [heading, card(null, empty('Choose two jobs', 'They are paired by task id.'))] };
  const jobs = await Promise.all([a, b].map(app.source.job));
  const overviews = await Promise.all([a, b].map(app.source.overview));
  const pair = await app.source.compare(a, b);
  const hurry = [pair, ...overviews].some((answer) => answer.pending_parts > 0);
  return { title: 'Compare', live: hurry || !jobs.every(hasEnded), hurry, body: [heading, comparison(jobs, overviews, pair)] };
}
