// Brings the page up to date in place, so that the focus, a selection, the scroll position and an open <details> stay.
// An element is the same as before if it has the same `data-key`. Rows that come, go or change their order need one.
"use strict";

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function identify(node) {
  if (!node.tagName) return node.nodeName;
  return `${node.tagName} ${node.dataset.key ?? (node.id || node.getAttribute("href") || node.classList[0] || "")}`;
}

// Asking for the selection lays the page out, so it is asked for only once in each update.
const selectedRange = (() => {
  let range;
  return () => {
    if (range === undefined) {
      range = getSelection().isCollapsed ? null : getSelection().getRangeAt(0);
      queueMicrotask(() => (range = undefined));
    }
    return range;
  };
})();

const isSelected = (node) => Boolean(selectedRange()?.intersectsNode(node));

function write(target, text) {
  if (target.textContent !== text && !isSelected(target)) target.textContent = text;
}

// Puts children into this order. It moves only what is out of place, and never what has the focus or is selected.
function arrange(parent, children) {
  let next = parent.firstChild;
  const nextElement = () => (next?.tagName ? next : next?.nextElementSibling);
  for (const child of children) {
    const isHere = child.parentNode === parent;
    if (isHere && (child === next || child === nextElement())) next = child.nextSibling;
    else if (!isHere || !(child.contains(document.activeElement) || isSelected(child))) parent.insertBefore(child, next);
    else if (next && next.compareDocumentPosition(child) & Node.DOCUMENT_POSITION_FOLLOWING) next = child.nextSibling;
  }
}

const patch = (() => {
  const waiting = new Map(); // by panel, the content that a selection holds back

  // Finds each new node's old self: first among those that are unchanged, and then by its identity.
  function pair(olds, news) {
    const pairs = new Map(), free = new Set(olds);
    for (const name of [(node) => node.outerHTML ?? node.data, identify]) {
      const named = new Map();
      for (const old of free) {
        const key = name(old);
        named.has(key) ? named.get(key).push(old) : named.set(key, [old]);
      }
      for (const fresh of news) {
        const old = !pairs.has(fresh) && named.get(name(fresh))?.shift();
        if (old) pairs.set(fresh, old), free.delete(old);
      }
    }
    return [pairs, free];
  }

  function copyAttributes(old, fresh) {
    const isViewers = (name) => name === "open" || (name === "tabindex" && old === document.activeElement);
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name) && !isViewers(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value && !isViewers(name)) old.setAttribute(name, value);
  }

  function patchChildren(parent, source) {
    if (isSelected(parent)) {
      const around = selectedRange().commonAncestorContainer;
      const isHeld = (around.tagName ? around : around.parentNode).contains(parent);
      if (isHeld) return parent.toggleAttribute("data-stale", parent.textContent !== source.textContent);
    }
    const news = [...source.childNodes], [pairs, gone] = pair(parent.childNodes, news);
    for (const old of gone) old.tagName && isSelected(old) ? old.toggleAttribute("data-stale", true) : old.remove();
    for (const [fresh, old] of pairs) {
      if (old.isEqualNode(fresh)) continue;
      if (old.tagName) copyAttributes(old, fresh), patchChildren(old, fresh);
      else old.data = fresh.data;
    }
    arrange(parent, news.map((fresh) => pairs.get(fresh) ?? fresh));
  }

  // If what had the focus is gone, its neighbour must not inherit it: Enter would then open another node.
  function keepFocus(was, parents, panel) {
    if (was.isConnected) return;
    const purpose = (one) => one.href ?? (one.closest(".copyable") && `${one.className} ${one.closest(".copyable").textContent}`);
    const left = parents.filter((each) => each.checkVisibility()), wanted = purpose(was); // an empty panel is hidden
    const near = left.filter((each) => wanted && panel.contains(each)).flatMap((each) => [...each.querySelectorAll("a, button")]);
    const twin = near.find((one) => purpose(one) === wanted && one.checkVisibility());
    if (!twin) left[0].tabIndex = -1;
    (twin ?? left[0]).focus({ preventScroll: true });
  }

  function patch(panel, content) {
    const was = document.activeElement, parents = [];
    for (let each = was; each; each = each.parentElement) parents.push(each);
    panel.removeAttribute("data-stale");
    patchChildren(panel, content.cloneNode(true));
    keepFocus(was, parents, panel);
    if (panel.matches("[data-stale], :has([data-stale])")) waiting.set(panel, content);
    else waiting.delete(panel);
  }

  document.addEventListener("selectionchange", () => waiting.forEach((content, panel) => patch(panel, content)));
  return patch;
})();
