// Gets the views' data from what a report holds, in the forms that a farm gives.

function reportGrid(tasks, { verdict, flag, task, order, offset, limit, sample, samples }) {
  const wanted = (cell) => (!verdict || cell.verdict === verdict) && (!flag || (flag === 'any' ? cell.flags : cell.flags?.includes(flag)));
  const rows = tasks.filter((row) => row.task_id.includes(task ?? ''))
    .map((row) => ({ ...row, rollouts: row.rollouts.filter(wanted) })).filter((row) => row.rollouts.length);
  const sign = { lowest: 1, highest: -1 }[order];
  const key = (row) => (row.mean_reward == null ? Number.MAX_VALUE : sign * row.mean_reward);
  if (sign) rows.sort((a, b) => key(a) - key(b));
  return {
    matching_tasks: rows.length,
    matching_rollouts: rows.reduce((sum, row) => sum + row.rollouts.length, 0),
    tasks: rows.slice(offset, offset + limit).map((row) => {
      const rest = row.rollouts.filter((cell) => cell.sample >= sample);
      return { ...row, rollouts: rest.slice(0, samples), next_sample: rest[samples]?.sample };
    }),
  };
}

function reportSource({ job, overview, tasks, cells, details }) {
  const opened = Object.keys(details).length;
  return {
    isFarm: false,
    home: ['jobs', job.id],
    leftOut: opened < overview.rows && `The figures and charts cover all ${count(overview.rows)} rollouts. To keep this file small, `
      + `${cells < overview.rows ? `the grid has ${count(cells)} of them, and ` : ''}only ${count(opened)} can be opened. The faint ones cannot.`,
    lacks: (rollout) => !Object.hasOwn(details, rollout),
    job: async () => ({ ...job, rows: overview.rows, scored: overview.scored, passed: overview.passed }),
    overview: async () => overview,
    grid: async (_, query) => reportGrid(tasks, query),
    async rollout(_, rollout) {
      if (this.lacks(rollout)) throw new Refusal(404, `this report leaves out rollout ${rollout}; the job's Parquet files have every row`);
      return details[rollout];
    },
  };
}
