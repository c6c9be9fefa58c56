// What a rollout did: its timeline, its processes and requests, and its changes to files.

const TIMELINE_EVENTS = 300;
const DEEPEST_INDENT = 12;

function commandLine({ argv, program }) {
  const quote = (word) => {
    if (/^[\w@%+=:,./-]+$/.test(word)) return word;
    return word.includes("'") ? `"${word.replace(/["$`\\]/g, '\\$&')}"` : `'${word}'`;
  };
  return argv?.length ? argv.map(quote).join(' ') : program;
}

function noTrace() {
  return card(null, empty('No trace', 'The agent ran nothing in a sandbox, or the job has tracing turned off.'));
}

function traceGaps(trace) {
  return trace?.truncated && note('This trace lacks something: it met a bound, or the sandbox broke down.');
}

function timelineTab(row) {
  // A row has only durations, and fork_ms includes the grader's fork. The agent's first process shows where its own ended.
  const began = Math.max(0, Math.min(row.fork_ms, row.trace?.processes?.[0]?.start_ms ?? Infinity));
  const ended = began + row.agent_ms;
  const graded = row.fork_ms + row.agent_ms;
  const phases = [
    { label: 'Fork', from: 0, to: began, tone: 'idle' }, { label: 'Agent', from: began, to: ended, tone: 'busy' },
    began < row.fork_ms && { label: "Grader's fork", from: ended, to: graded, tone: 'idle' },
    { label: 'Grader', from: graded, to: graded + row.score_ms, tone: 'flag' },
  ].filter(Boolean);
  const events = [
    ...(row.trace?.processes ?? []).map((p) => ({
      label: h('code', null, commandLine(p)), from: p.start_ms, to: p.end_ms ?? Math.max(ended, p.start_ms), unended: p.end_ms == null,
      tone: p.denied || p.exit ? 'bad' : 'good',
    })),
    ...(row.trace?.requests ?? []).map((r) => ({ label: h('code', null, `${r.method} ${r.url}`), from: r.time_ms, tone: r.allowed ? 'busy' : 'bad' })),
  ].sort((a, b) => a.from - b.from);
  const spans = [...phases, ...events.slice(0, TIMELINE_EVENTS)];
  const end = Math.max(...spans.map((span) => span.to ?? span.from)) || 1;
  const share = (ms) => `${(100 * Math.max(0, ms)) / end}%`;
  const took = (span) => (span.unended ? 'end not seen' : span.to != null && duration(span.to - span.from));
  return [
    traceGaps(row.trace),
    events.length > TIMELINE_EVENTS && note(`These are the first ${TIMELINE_EVENTS} of ${count(events.length)} events. The Trace tab has the rest.`),
    card(`After ${duration(row.queue_ms)} in the queue`, h('div', { class: 'timeline' }, table(['What', '#Start', '#Took', `0 to ${duration(end)}`], spans.map((span) => [
      span.label, duration(span.from), took(span),
      h('div', { class: 'track' }, h('i', { class: span.tone, style: { left: share(span.from), width: share((span.to ?? span.from) - span.from) } })),
    ])))),
  ];
}

// processTree puts each process below its parent. It keeps a stack of its own, since a chain may be very long.
function processTree(processes) {
  const children = new Map(processes.map((process) => [process.id, []]));
  const roots = [];
  for (const process of processes) ((process.parent < process.id && children.get(process.parent)) || roots).push(process);
  const ordered = [];
  for (const stack = roots.map((process) => [process, 0]).reverse(); stack.length;) {
    const [process, depth] = stack.pop();
    ordered.push([process, depth]);
    for (const child of children.get(process.id).splice(0).reverse()) stack.push([child, depth + 1]);
  }
  return ordered;
}

function traceTab({ trace }) {
  if (!trace) return noTrace();
  const processes = processTree(trace.processes ?? []).map(([process, depth]) => [
    h('code', { class: 'command', title: process.program, style: { marginLeft: `${1.2 * Math.min(depth, DEEPEST_INDENT)}em` } }, commandLine(process)),
    duration(process.start_ms), process.end_ms == null ? NONE : duration(process.end_ms - process.start_ms), process.denied ? badge('denied') : process.exit ?? NONE,
  ]);
  const requests = (trace.requests ?? []).map((r) => [h('code', null, `${r.method} ${r.url}`), badge(r.allowed ? 'allowed' : 'refused'), duration(r.time_ms), r.status || NONE]);
  return [
    traceGaps(trace),
    card('Processes', processes.length ? table(['Command', '#Start', '#Took', '#Exit'], processes) : empty('No processes')),
    card('Network requests', requests.length ? table(['Request', 'Outcome', '#At', '#Status'], requests) : empty('No requests')),
  ];
}

function diffBlock(diff) {
  let inHunk = !/^@@/m.test(diff);
  return h('pre', { class: 'diff', tabindex: 0 }, diff.replace(/\n$/, '').split('\n').map((line) => {
    inHunk ||= line.startsWith('@@');
    return h('span', { class: inHunk ? { '+': 'added', '-': 'removed', '@': 'hunk' }[line[0]] : 'hunk' }, line || ' ');
  }));
}

function filesTab({ trace }) {
  if (!trace) return noTrace();
  if (!trace.files?.length) return [traceGaps(trace), card(null, empty('The agent changed no files'))];
  return [traceGaps(trace), trace.files.map((file) => h('section', { class: 'card file' },
    h('h2', null, badge(file.change), h('code', null, file.path),
      file.change !== 'deleted' && h('span', { class: 'quiet', title: file.sha256 }, bytes(file.size), file.sha256 && ` · sha256 ${file.sha256.slice(0, 12)}`)),
    file.diff && diffBlock(file.diff)))];
}
