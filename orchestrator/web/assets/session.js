// Signing in and out, and the bar at the top.

function changeToken(token) {
  if (token) sessionStorage.setItem(TOKEN_KEY, token);
  else sessionStorage.removeItem(TOKEN_KEY);
  app.who = app.opened = null;
  render();
}

function signInView(error) {
  const field = h('input', { id: 'token', type: 'password', autocomplete: 'off', required: true, pattern: '\\s*[!-~]+\\s*', autofocus: true });
  const onsubmit = (event) => {
    event.preventDefault();
    changeToken(field.value.trim());
  };
  return {
    title: 'Sign in',
    body: h('form', { class: 'card sign-in', onsubmit }, h('h1', null, 'Sign in'), error && note(sentence(error)),
      h('label', null, 'Token', field), h('button', { id: 'sign-in' }, 'Sign in'),
      h('p', { class: 'quiet' }, 'An admin makes one with ', h('code', null, 'rollfarm token create'), '. It is kept until you close this tab.')),
  };
}

function topBar(section) {
  const tab = (name, label) => h('a', { id: `to-${label.toLowerCase()}`, href: link(name ? [name] : []), 'aria-current': section === name && 'page' }, label);
  return h('div', null,
    h('a', { class: 'brand', href: link([]) }, 'rollfarm'),
    !app.source.isFarm && h('span', { class: 'quiet' }, 'report'),
    app.who?.role && h('nav', { 'aria-label': 'Sections' }, tab('', 'Jobs'), tab('compare', 'Compare'), tab('workers', 'Workers')),
    app.who?.role && sessionStorage.getItem(TOKEN_KEY) && h('div', { class: 'actions' },
      h('span', { class: 'quiet' }, `${app.who.user} (${app.who.role})`), h('button', { id: 'sign-out', onclick: () => changeToken('') }, 'Sign out')));
}
