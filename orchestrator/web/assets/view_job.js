// One job: its figures, its charts and its grid.

function hasEnded(job) {
  return job.state === 'finished' || job.state === 'cancelled';
}

function jobActions(job) {
  if (!app.source.isFarm) return [];
  const button = (action, label, question) => app.who.role !== 'viewer' && h('button', {
    id: action,
    onclick: () => (!question || confirm(plain(question))) && app.source.act(job.id, action).then(() => render(), (error) => alert(plain(sentence(error)))),
  }, label);
  return [
    h('a', { class: 'button', href: link(['compare'], { a: job.id }) }, 'Compare'),
    !hasEnded(job) && job.state !== 'cancelling' && button('cancel', 'Cancel job', `Cancel ${jobName(job)}? It keeps the rows that it has.`),
    hasEnded(job) && job.scored < job.rollouts && button('retry', `Retry ${count(job.rollouts - job.scored)} unscored`),
  ];
}

function jobFigures(job, overview) {
  const best = overview.pass_at_k.at(-1);
  return h('div', { class: 'figures' },
    figure('Rollouts', count(job.rows), [job.rows < job.rollouts ? `of ${count(job.rollouts)}` : counted(overview.tasks, 'task'), job.running > 0 && `, ${count(job.running)} running`]),
    figure('Mean reward', decimal(overview.mean_reward?.value), interval(overview.mean_reward)),
    figure('Passed', percent(overview.passed, overview.scored), `${count(overview.passed)} of ${count(overview.scored)} scored`),
    figure(`pass@${best?.k ?? 1}`, decimal(best?.value), interval(best)),
    figure('Unscored', count(overview.rows - overview.scored),
      overview.rows > overview.scored ? `as 0, the mean is ${decimal(overview.mean_reward_unscored_as_zero?.value)}` : 'in no estimate'),
    figure('Flagged', count(overview.flagged), 'from their traces'));
}

async function jobView({ path: [, id], query }) {
  // The job comes first, so that one which has ended is never shown with the rows of before.
  const job = await app.source.job(id);
  const ended = hasEnded(job);
  // Only a retry changes such a job's rows, so they are not asked for again.
  const key = ended && `${job.generation} ${link([id], query)}`;
  const { overview, grid } = key && app.settled?.key === key ? app.settled
    : { overview: await app.source.overview(id), grid: await app.source.grid(id, gridQuery(query)) };
  app.settled = overview.pending_parts ? null : { key, overview, grid };
  return {
    title: jobName(job),
    live: app.source.isFarm,
    hurry: overview.pending_parts > 0,
    body: [
      h('div', { class: 'heading' }, h('h1', null, jobName(job)), badge(job.state),
        h('span', { class: 'quiet' }, [job.name && job.id, job.owner, job.submitted && moment(job.submitted)].filter(Boolean).join(' · ')),
        h('div', { class: 'actions' }, jobActions(job))),
      job.reason && note(job.reason),
      !ended && job.rollouts > 0 && progress(job),
      !ended && overview.rows > 0 && h('p', { class: 'quiet' }, `The charts cover the ${counted(overview.rows, 'rollout')} written so far. Quick ones come first, so they are no fair sample.`),
      coverage(overview),
      app.source.leftOut && note(app.source.leftOut),
      jobFigures(job, overview),
      overview.rows === 0 ? card(null, empty('No results yet', 'Rollouts appear here a few seconds after they end.')) : [
        h('div', { class: 'columns' },
          card('Rollouts by reward', rewardChart(overview)), card('pass@k, with 95% intervals', passChart(overview)), card('Rollouts a second', throughputChart(overview))),
        card(null, gridFilters(id, query, overview), gridTable(id, query, grid)),
      ],
    ],
  };
}
