// Builds elements. Every string goes in as text, with what is invisible made visible.

// Control characters but for tab and line break, and those that reorder or hide text.
const UNSEEN = /((?:(?![\t\n])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}])+)/u;
// Beyond this many runs of them, one text gets no marks, which would make the page crawl.
const MOST_MARKS = 2000;
const CONTROL_NAMES = { 0: 'NUL', 7: 'BEL', 8: 'BS', 13: 'CR', 27: 'ESC' };

function spell(run) {
  return Array.from(run, (character) => {
    const code = character.codePointAt(0);
    return `‹${CONTROL_NAMES[code] ?? `U+${code.toString(16).toUpperCase().padStart(4, '0')}`}›`;
  }).join('');
}

function plain(text) {
  return text.split(UNSEEN).map((piece, i) => (i % 2 ? spell(piece) : piece)).join('');
}

function appendText(parent, text) {
  const pieces = text.split(UNSEEN);
  if (pieces.length > 2 * MOST_MARKS) {
    parent.append(plain(text));
    return;
  }
  pieces.forEach((piece, i) => piece && parent.append(i % 2 ? h('span', { class: 'unseen' }, spell(piece)) : piece));
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith('on')) element.addEventListener(name.slice(2), value);
    else if (name === 'style') Object.assign(element.style, value);
    else if (value === true) element.setAttribute(name, '');
    else if (value !== false && value != null) element.setAttribute(name, name === 'value' ? value : plain(String(value)));
  }
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child !== false && child != null) appendText(element, String(child));
  }
  return element;
}

function h(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);
}
