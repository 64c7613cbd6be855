// The overview's search and keys, and the line under the map that tells of one node. The hub does the searching.
"use strict";
{
  const REST = 30; // a search is renewed after this many times as long as it took the hub
  const { nodes, groups, map } = fleet;
  const [search, troubled, found, readout, results] = ["search", "troubled", "found", "readout", "results"].map((id) => document.getElementById(id));
  const hint = readout.firstChild.cloneNode(true);
  let stop = null, told = null; // the map's one tab stop, and the node in the readout
  let answer = { text: "" }, asking = null, due = 0, isDrawn = false;

  const shown = () => [...map.querySelectorAll(".clique:not([hidden]) a:not(.dim)")];

  const isSearchPinned = () => getComputedStyle(search.closest("header")).position === "sticky";

  async function ask(text) {
    if (!text) return { text, html: "" };
    try {
      const reply = await fetch("/page/search", { method: "POST", body: text, signal: AbortSignal.timeout(10000) });
      if (!reply.ok) throw new Error(reply.statusText);
      const { names, ...rest } = await reply.json();
      return { text, names: new Set(names), ...rest };
    } catch {
      return text === answer.text ? answer : { text, html: '<p class="problem">The hub does not answer this search. Trying again.</p>' };
    }
  }

  // One question at a time, so that quick typing doesn't queue up work at the hub.
  function renew() {
    return (asking ??= (async () => {
      do {
        answer = await ask(search.value.trim());
        due = performance.now() + REST * 1000 * (answer.took ?? 0);
        live.show(results, answer.html);
        filter();
      } while (answer.text !== search.value.trim());
      asking = null;
    })());
  }

  function filter() {
    if (!isDrawn) return;
    let count = 0;
    for (const group of groups.values()) {
      const isDim = (node) => Boolean(answer.names && !answer.names.has(node.name));
      let here = 0;
      for (const node of group.members) here += !isDim(node);
      const isWanted = here && (group.troubled || !troubled.checked);
      const hidden = !isWanted && !group.cells.contains(document.activeElement);
      if (hidden !== group.box.hidden) group.box.hidden = hidden;
      for (const node of hidden ? [] : group.members) {
        if (isDim(node) !== Boolean(node.dim)) node.cell.classList.toggle("dim", (node.dim = isDim(node)));
      }
      if (isWanted) count += here;
    }
    const narrowed = answer.names || troubled.checked;
    const words = narrowed ? `${count.toLocaleString("en")} of ${nodes.size.toLocaleString("en")} shown` : "";
    write(found, nodes.size ? words : "No node has reported yet. Give the agents a [fleet] table.");
    const isStopGone = !stop?.isConnected || stop.node.dim || stop.node.group.box.hidden;
    if (isStopGone && stop !== document.activeElement) rest(map.querySelector(".clique:not([hidden]) a:not(.dim)"));
    tell(told);
    if (answer.text === search.value.trim()) document.dispatchEvent(new Event("usable"));
  }

  function rest(cell) {
    if (stop) stop.tabIndex = -1;
    if ((stop = cell)) stop.tabIndex = 0;
  }

  function tell(node) {
    told = node;
    if (!node?.cell.isConnected) return patch(readout, element("p", "", hint));
    const why = [node.cause, node.message, node.odd, node.group.label && `clique ${node.group.label}`].filter(Boolean).join(" · ");
    const badge = element("span", "badge", element("i", `mark ${node.state}`), node.state);
    const note = node.note ? element("span", "note", node.note) : "";
    patch(readout, element("p", "", element("b", "", node.name), " ", badge, " ", element("span", "quiet", why), " ", note));
  }

  async function find(text, mayScroll) {
    if (search.value !== text) search.value = text;
    history.replaceState(history.state, "", searchAddress(text.trim()));
    await renew();
    if (text && mayScroll) found.closest(".card").scrollIntoView({ block: "nearest" });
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
    if (isTyping(event) || !(["m", "n"].includes(event.key) || moves[event.key])) return;
    const cells = shown(), at = cells.indexOf(event.target);
    if (event.key === "m") stop?.focus();
    else if (event.key === "n") [...cells.slice(at + 1), ...cells].find((cell) => cell.node.troubled)?.focus();
    else if (at >= 0 && moves[event.key]) moves[event.key](cells, at)?.focus();
    else return;
    event.preventDefault();
  });

  search.form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await renew();
    if (answer.address) location.assign(answer.address);
    else if (document.activeElement === search) (shown()[0] ?? results.querySelector("a"))?.focus();
  });

  document.addEventListener("find", (event) => {
    event.preventDefault();
    find(event.detail === search.value ? "" : event.detail, true);
  });

  map.addEventListener("focusin", ({ target }) => target.node && (rest(target), tell(target.node)));
  map.addEventListener("mouseover", ({ target }) => target.node && tell(target.node));
  map.addEventListener("mouseleave", () => tell(document.activeElement.node));
  search.addEventListener("input", () => find(search.value, isSearchPinned()));
  troubled.addEventListener("change", filter);
  document.addEventListener("drawn", () => ((isDrawn = true), filter()));
  document.addEventListener("news", () => answer.text && performance.now() >= due && renew());
  search.value = new URLSearchParams(location.search || location.hash.slice(1)).get("q") ?? "";
  if (search.value) renew();
}
