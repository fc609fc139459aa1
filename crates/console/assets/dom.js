// Building pages. A string only ever becomes a text node or an attribute's value, never markup.

export function h(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const name in attributes) {
    if (attributes[name] != null && attributes[name] !== false) node.setAttribute(name, attributes[name]);
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) node.append(child);
  }
  return node;
}

// Changes only what differs, so that an update moves neither the focus nor what is being typed.
export function morph(shown, wanted) {
  const [old, fresh] = [[...shown.childNodes], [...wanted.childNodes]];
  for (const node of old.slice(fresh.length)) node.remove();
  fresh.forEach((node, at) => {
    const there = old[at];
    if (!there) shown.append(node);
    // A button that means something else must not inherit the focus, and a key press with it.
    else if (there.nodeName !== node.nodeName || there.dataset?.action !== node.dataset?.action)
      there.replaceWith(node);
    else if (node.nodeType === Node.TEXT_NODE) {
      if (there.data !== node.data) there.data = node.data;
    } else if (!there.isEqualNode(node)) {
      for (const name of there.getAttributeNames()) if (!node.hasAttribute(name)) there.removeAttribute(name);
      for (const { name, value } of node.attributes) there.setAttribute(name, value);
      morph(there, node);
    }
  });
}

export function span(seconds) {
  const [size, unit] = [
    [172800, "d"],
    [7200, "h"],
    [120, "min"],
  ].find(([least]) => seconds >= least) ?? [2, "s"];
  return `${Math.max(0, Math.floor(seconds / (size / 2)))} ${unit}`;
}

export const age = (time) => `${span((Date.now() - new Date(time)) / 1000)} ago`;

// Its text is kept up to date.
export const ago = (time) => time && h("time", { datetime: time, title: time }, age(time));

export function table(header, rows, none) {
  if (!rows.length) return h("p", { class: "quiet" }, none);
  return h(
    "table",
    {},
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        header.map((name) => h("th", { scope: "col" }, name)),
      ),
    ),
    h(
      "tbody",
      {},
      rows.map((row) =>
        h(
          "tr",
          {},
          row.map((cell) => h("td", {}, cell)),
        ),
      ),
    ),
  );
}
