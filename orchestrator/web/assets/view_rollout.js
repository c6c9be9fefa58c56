// One rollout: what it wrote, and how it was graded.

function outputTab(row) {
  const texts = [
    ['Completion', row.completion], ['Standard output', row.stdout !== row.completion && row.stdout],
    ['Standard error', row.stderr], ["Grader's output", row.grader_output],
  ].filter(([, text]) => text);
  if (!texts.length) return card(null, empty('Neither the agent nor the grader printed anything'));
  return [row.truncated && note("The agent's output was cut at its limit."), texts.map(([title, text]) => card(title, block(text)))];
}

function transcriptTab({ transcript }) {
  if (!transcript?.messages?.length) return card(null, empty('No transcript', 'Only a ', h('code', null, 'model'), ' agent has one.'));
  return transcript.messages.map((message) => h('section', { class: 'card message' },
    h('h2', null, badge(message.role, message.role === 'assistant' ? 'busy' : 'idle'), h('span', { class: 'quiet' }, [
      message.role === 'assistant' && transcript.model, message.step, message.tool_call_id, message.finish_reason,
      message.completion_tokens != null && counted(message.completion_tokens, 'token'),
    ].filter(Boolean).join(' · '))),
    message.reasoning && h('details', null, h('summary', null, 'Reasoning'), block(message.reasoning)),
    message.content && block(message.content),
    message.tool_calls?.map((call) => [h('h3', null, 'Calls ', h('code', null, call.name)), block(call.arguments)])));
}

function testsTab({ tests, metrics }) {
  return [
    card(null, tests?.length ? table(['Test', 'Outcome', 'Message'], tests.map((test) => [h('code', null, test.name), badge(test.status), test.message && block(test.message)]))
      : empty('No tests', 'The grader gave one verdict for the whole rollout.')),
    metrics?.length > 0 && card('Sub-rewards', table(['Name', '#Value'], metrics.map((metric) => [metric.name, decimal(metric.value)]))),
  ];
}

function detailsTab(row, attachments) {
  const keys = ['rollout_id', 'status', 'reward', 'agent_status', 'exit_code', 'attempt', 'seed', 'runtime', 'emulated', 'cpu_scale', 'snapshot', 'worker',
    'started_at', 'turns', 'prompt_tokens', 'completion_tokens'];
  return [
    card(null, table(['Column', 'Value'], keys.filter((key) => row[key] != null && row[key] !== '').map((key) => [key, h('code', null, String(row[key]))]))),
    attachments.length > 0 && card('Kept in the Parquet row', table(['Name', '#Size'], attachments.map((file) => [h('code', null, file.name), bytes(file.bytes)]))),
    row.metadata && row.metadata !== '{}' && card('Metadata', block(row.metadata)),
  ];
}

async function rolloutView({ path: [, id, , rollout], query }) {
  // The tabs of one rollout share one read.
  const key = link([id, rollout]);
  const { job, detail } = app.opened?.key === key ? app.opened : { job: await app.source.job(id), detail: await app.source.rollout(id, rollout) };
  const { row, attachments, shortened } = detail;
  app.opened = { key, job, detail };
  const tabs = [
    ['output', 'Output', outputTab], ['transcript', 'Transcript', transcriptTab, row.transcript?.messages], ['tests', 'Tests', testsTab, row.tests],
    ['timeline', 'Timeline', timelineTab], ['trace', 'Trace', traceTab, row.trace?.processes], ['files', 'Files', filesTab, row.trace?.files], ['details', 'Details', detailsTab],
  ];
  const open = tabs.find(([name]) => name === query.tab) ?? tabs[0];
  return {
    title: `${row.task_id}, sample ${row.sample}`,
    body: [
      h('a', { id: 'back', href: app.lastGrid?.id === id ? app.lastGrid.address : link(['jobs', id]) }, `← ${jobName(job)}`),
      h('div', { class: 'heading' }, h('h1', null, row.task_id), h('span', { class: 'quiet' }, `sample ${row.sample}`),
        badge(row.verdict || row.status), row.flags?.map((flag) => badge(flag, 'flag'))),
      row.error && h('div', { class: 'note' }, 'Not scored:', block(row.error)),
      shortened.length > 0 && note(`Too long to show whole: ${shortened.join(', ')}. The job's Parquet files have it all.`),
      h('div', { class: 'figures' },
        figure('Reward', decimal(row.reward), row.reward == null && 'none, which is not 0'),
        figure('Agent', row.agent_status || NONE, row.exit_code != null && `exit status ${row.exit_code}`),
        figure('Time', duration(row.fork_ms + row.agent_ms + row.score_ms), `${duration(row.cpu_ms)} of CPU`),
        figure('Peak memory', row.peak_memory ? bytes(row.peak_memory) : NONE, row.runtime)),
      h('nav', { class: 'tabs', 'aria-label': 'Rollout' }, tabs.map(([tab, label, , items]) => h('a', {
        id: `tab-${tab}`, href: link(['jobs', id, 'rollouts', rollout], { tab }), 'aria-current': tab === open[0] && 'page',
      }, label, items?.length > 0 && h('small', null, count(items.length))))),
      open[2](row, attachments),
    ],
  };
}
