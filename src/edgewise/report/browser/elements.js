// Every element that a script adds is made here. Strings become text nodes, so users' text is never read as markup.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter(Boolean));
  return made;
}

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
