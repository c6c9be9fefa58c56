// Picks the view that the address names, shows it, and keeps it fresh.
// A view gives { title, body }, with live if it should be asked for again, and hurry if at once.

const REFRESH_MS = 2000;

const app = { source: null, who: null, turn: 0, timer: 0, shown: null, opened: null, settled: null, lastGrid: null };

function go(address) {
  location.hash = address;
}

function sentence({ message }) {
  return `${message[0].toUpperCase()}${message.slice(1)}.`;
}

function currentRoute() {
  const [path, search] = location.hash.replace(/^#\/?/, '').split(/\?(.*)/s);
  const names = path.split('/').filter(Boolean).map(decodeURIComponent);
  return { path: names.length ? names : app.source.home ?? [], query: Object.fromEntries(new URLSearchParams(search)) };
}

async function loadView() {
  if (app.source.isFarm) {
    app.who ??= await app.source.whoami();
    if (!app.who.role) return signInView();
  }
  const route = currentRoute();
  const views = new Map([['jobs/*', jobView], ['jobs/*/rollouts/*', rolloutView]]);
  if (app.source.isFarm) views.set('', jobsView).set('compare', compareView).set('workers', workersView);
  const view = views.get(route.path.map((name, i) => (i % 2 ? '*' : name)).join('/'));
  if (!view) throw new Refusal(404, 'there is no such page');
  if (view !== rolloutView) app.opened = null;
  if (view === jobView) app.lastGrid = { id: route.path[1], address: link(route.path, route.query) };
  return view(route);
}

function errorView(error) {
  if (error.status === 401) {
    sessionStorage.removeItem(TOKEN_KEY);
    app.who = app.opened = null;
    return signInView(error);
  }
  const passing = error.status === 429 || error.status >= 500;
  if (!(error instanceof Refusal || error instanceof URIError)) console.error(error);
  const title = { 403: 'Not allowed', 404: 'Not found' }[error.status] ?? 'This cannot be shown';
  return {
    title,
    live: passing,
    trouble: passing && `${sentence(error)} What is shown may be out of date; this page keeps trying.`,
    body: card(null, empty(title, sentence(error), ' ', passing ? 'This page keeps trying.' : h('a', { href: link([]) }, 'Go to the start'))),
  };
}

// swap leaves alone what has not changed, and otherwise keeps the keyboard's place.
function swap(parent, content, force) {
  if (!force && parent.firstChild?.isEqualNode(content)) return;
  const focused = parent.contains(document.activeElement) && document.activeElement;
  const same = (element) => (focused.id ? element.id === focused.id : focused.hash && element.hash === focused.hash);
  parent.replaceChildren(content);
  if (focused) ([...parent.querySelectorAll('a, button, input, select')].find(same) ?? parent).focus({ preventScroll: true });
}

// A refresh must not take away a selection, an open menu or what is half typed.
function isInUse() {
  const field = document.activeElement;
  const menuIsOpen = field?.matches('select') && (!CSS.supports('selector(:open)') || field.matches(':open'));
  return !getSelection().isCollapsed || menuIsOpen || (field?.matches('input') && field.value !== field.defaultValue);
}

async function render(refreshing = false) {
  const turn = ++app.turn;
  const main = document.getElementById('view');
  const again = (ms) => { app.timer = setTimeout(render, ms, true); };
  clearTimeout(app.timer);
  if (refreshing && document.hidden) return again(REFRESH_MS);
  if (!refreshing) main.setAttribute('aria-busy', 'true');
  const view = await loadView().catch(errorView);
  if (turn !== app.turn) return;

  const stale = refreshing && view.trouble && app.shown.whole;
  swap(document.getElementById('alert'), h('div', null, stale && note(view.trouble)));
  if (!stale && !(refreshing && view.live && isInUse())) {
    const page = location.hash.split('?')[0];
    swap(document.getElementById('top'), topBar(page.match(/^#\/(compare|workers)/)?.[1] ?? ''));
    swap(main, h('div', null, view.body), !refreshing);
    if (page !== app.shown?.page) scrollTo(0, 0);
    main.querySelector('[autofocus]')?.focus();
    document.title = `${plain(view.title)} · rollfarm`;
    app.shown = { page, whole: !view.trouble };
  }
  main.removeAttribute('aria-busy');
  if (view.live) again(view.hurry ? 0 : REFRESH_MS);
}

function start() {
  const report = document.getElementById('report');
  app.source = report ? reportSource(JSON.parse(report.textContent)) : farmSource();
  addEventListener('hashchange', () => render());
  render();
}
