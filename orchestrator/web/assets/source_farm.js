// Gets the views' data from a farm. The token stays in this tab's storage, and goes only into a header.

const TOKEN_KEY = 'rollfarm.token';

class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

async function request(method, path, query = {}) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  // The address is relative, so that a proxy may put the farm under a path.
  const response = await fetch(`v1${link(path, query).slice(1)}`, { method, headers, signal: AbortSignal.timeout(60e3) }).catch(() => {
    throw new Refusal(503, 'the farm does not answer; check that `rollfarm serve` runs');
  });
  const body = await response.json().catch(() => null);
  if (!response.ok || !body) throw new Refusal(response.ok ? 503 : response.status, body?.detail ?? `the farm's answer (${response.status}) is not JSON`);
  return body;
}

function farmSource() {
  const get = (path, query) => request('GET', path, query);
  return {
    isFarm: true,
    whoami: () => get(['whoami']),
    jobs: (query) => get(['jobs'], query),
    job: (id) => get(['jobs', id]),
    overview: (id) => get(['jobs', id, 'overview']),
    grid: (id, query) => get(['jobs', id, 'grid'], query),
    rollout: (id, rollout) => get(['jobs', id, 'rollouts', rollout]),
    compare: (a, b) => get(['jobs', a, 'compare', b]),
    workers: () => get(['workers']),
    act: (id, action) => request('POST', ['jobs', id, action]),
  };
}
