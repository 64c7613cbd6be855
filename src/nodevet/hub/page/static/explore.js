// Search, the keyboard, and the line under the map that tells of one node.
"use strict";
{
  const { nodes, groups, map } = fleet;
  const [search, troubled, found, readout] = ["search", "troubled", "found", "readout"].map((id) => document.getElementById(id));
  const hint = readout.firstChild;
  let stop = null, told = null; // the map's one tab stop, and the node in the readout

  // One part of a host list, such as gpu[001-064,070]. Only its last number may be folded, as the hub does it.
  function inRanges(head, list, tail) {
    const ranges = list.split(",").map((range) => range.split("-"));
    return ({ name }) => {
      const digits = name.startsWith(head) && name.endsWith(tail) ? name.slice(head.length, name.length - tail.length) : "";
      const within = ([low, high = low]) => +digits >= +low && +digits <= +high && digits === `${+digits}`.padStart(low.length, "0");
      return /^\d+$/.test(digits) && ranges.some(within);
    };
  }

  function test(word) {
    if (word === "is:odd") return (node) => node.odd;
    if (word.startsWith("is:")) return (node) => node.state === word.slice(3);
    if (/[[,]/.test(word)) {
      const parts = word.match(/(?:[^,[]|\[[^\]]*\])+/g) ?? [], names = new Set(parts);
      const folded = parts.map((part) => part.match(/^([^[]*)\[([\d,-]+)\]([^[]*)$/)).filter(Boolean);
      const tests = folded.map((match) => inRanges(...match.slice(1)));
      return (node) => names.has(node.name) || tests.some((passes) => passes(node));
    }
    return (node) => node.words.includes(word) || node.state === word;
  }

  const shown = () => [...map.querySelectorAll(".clique:not([hidden]) a:not(.dim)")];

  function filter() {
    const tests = search.value.toLowerCase().replace(/\s*,\s*/g, ",").split(/\s+/).filter(Boolean).map(test);
    let count = 0;
    for (const group of groups.values()) {
      let here = 0;
      for (const node of group.members) {
        const dim = !tests.every((passes) => passes(node));
        if (dim !== Boolean(node.dim)) node.cell.classList.toggle("dim", (node.dim = dim));
        here += !dim;
      }
      const hidden = !here || (troubled.checked && !group.troubled);
      if (hidden !== group.box.hidden) group.box.hidden = hidden;
      if (!hidden) count += here;
    }
    const narrowed = tests.length || troubled.checked;
    const words = narrowed ? `${count.toLocaleString("en")} of ${nodes.size.toLocaleString("en")} shown` : "";
    const text = nodes.size ? words : "No node has reported yet. Give the agents a [fleet] table.";
    if (found.textContent !== text) found.textContent = text;
    if (!stop?.isConnected || stop.node.dim || stop.node.group.box.hidden) rest(shown()[0]);
    tell(told);
  }

  function rest(cell) {
    if (stop) stop.tabIndex = -1;
    if ((stop = cell)) stop.tabIndex = 0;
  }

  function tell(node) {
    told = node;
    if (!node?.cell.isConnected) return readout.replaceChildren(hint);
    const why = [node.cause, node.message, node.odd, node.group.label && `clique ${node.group.label}`].filter(Boolean).join(" · ");
    const badge = element("span", "badge", element("i", `mark ${node.state}`), node.state);
    readout.replaceChildren(element("b", "", node.name), badge, element("span", "quiet", why));
  }

  function find(text) {
    search.value = text;
    filter();
    history.replaceState(null, "", text && text.length < 2000 ? `/?q=${encodeURIComponent(text)}` : "/");
  }

  // The nearest cell in the row above or below. Those further off than a few rows are not measured.
  function vertical(cells, at, way) {
    const from = cells[at].getBoundingClientRect();
    let best = null, least = Infinity;
    for (let step = 1; step < 250 && cells[at + way * step]; step++) {
      const to = cells[at + way * step].getBoundingClientRect(), rise = (to.top - from.top) * way;
      const distance = rise + 3 * Math.abs(to.left - from.left);
      if (rise > 2 && distance < least) [best, least] = [cells[at + way * step], distance];
    }
    return best;
  }

  const moves = {
    ArrowRight: (cells, at) => cells[at + 1],
    ArrowLeft: (cells, at) => cells[at - 1],
    ArrowDown: (cells, at) => vertical(cells, at, 1),
    ArrowUp: (cells, at) => vertical(cells, at, -1),
    Home: (cells) => cells[0],
    End: (cells) => cells.at(-1),
  };

  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "Escape") return find("");
    if (event.target === search || !(["m", "n"].includes(event.key) || moves[event.key])) return;
    const cells = shown(), at = cells.indexOf(event.target);
    if (event.key === "m") stop?.focus();
    else if (event.key === "n") [...cells.slice(at + 1), ...cells].find((cell) => cell.node.troubled)?.focus();
    else if (at >= 0 && moves[event.key]) moves[event.key](cells, at)?.focus();
    else return;
    event.preventDefault();
  });

  search.form.addEventListener("submit", (event) => {
    event.preventDefault();
    const cells = shown(), named = nodes.get(search.value.trim().toLowerCase())?.cell;
    if (named || cells.length === 1) location.assign((named ?? cells[0]).href);
    else cells[0]?.focus();
  });

  document.addEventListener("click", (event) => {
    const wanted = event.target.closest("[data-find]")?.dataset.find;
    if (!wanted) return;
    find(wanted === search.value ? "" : wanted);
    map.scrollIntoView({ block: "nearest" });
  });

  map.addEventListener("focusin", ({ target }) => target.node && (rest(target), tell(target.node)));
  map.addEventListener("mouseover", ({ target }) => target.node && tell(target.node));
  map.addEventListener("mouseleave", () => tell(document.activeElement.node));
  search.addEventListener("input", () => find(search.value));
  troubled.addEventListener("change", filter);
  document.addEventListener("drawn", filter);
  search.value = new URLSearchParams(location.search).get("q") ?? "";
}
