// Draws the nodes, grouped by clique. A change touches only its own cell and group. Foreign text is only ever text.
"use strict";
const fleet = { nodes: new Map(), groups: new Map(), odd: new Map(), map: document.getElementById("map") };

{
  const DENSE = 1200; // nodes
  const { nodes, groups, odd, map } = fleet;
  const order = new Intl.Collator("en", { numeric: true }).compare;

  function groupOf(clique, label) {
    if (!groups.has(clique)) {
      const name = element(clique ? "button" : "span", "plain name"), tally = element("span", "tally");
      const cells = element("div", "cells"), box = element("div", "clique", element("p", "", name, tally), cells);
      if (clique) Object.assign(name, { title: `Show only clique ${clique}`, tabIndex: -1 }).dataset.find = clique;
      box.dataset.key = clique;
      box.role = "group";
      groups.set(clique, { clique, label, box, name, cells, tally, members: new Set() });
    }
    return groups.get(clique);
  }

  function place(name, fields, touched) {
    let node = nodes.get(name);
    const from = node?.group, to = fields && groupOf(fields[1], fields[2]);
    if (from && from !== to) {
      from.members.delete(node);
      node.cell.remove();
      touched.add(from);
    }
    if (!fields) return nodes.delete(name);
    if (!node) {
      nodes.set(name, (node = { name, cell: element("a", "") }));
      Object.assign(node.cell, { href: `/nodes/${encodeURIComponent(name)}`, tabIndex: -1, node });
    }
    [node.state, , , node.cause, node.message, node.note, node.isCapped] = fields;
    node.group = to;
    to.grown ||= from !== to;
    to.members.add(node);
    paint(node, touched);
  }

  function paint(node, touched) {
    node.odd = odd.get(node.name) ?? "";
    node.troubled = node.state !== "healthy" || Boolean(node.odd);
    node.cell.className = `mark ${node.state}${node.odd && " odd"}${node.note ? " noted" : ""}${node.isCapped ? " capped" : ""}${node.dim ? " dim" : ""}`;
    node.cell.ariaLabel = [node.name, node.state, node.cause, node.odd, node.note].filter(Boolean).join(", ");
    touched.add(node.group);
  }

  function tidy(group) {
    if (!group.members.size) {
      group.box.remove();
      return groups.delete(group.clique);
    }
    const members = [...group.members];
    if (group.grown) arrange(group.cells, members.sort((a, b) => order(a.name, b.name)).map((node) => node.cell));
    const usable = members.filter((node) => node.state === "healthy" || node.state === "degraded").length;
    group.grown = false;
    group.first = group.cells.firstChild.node.name;
    write(group.name, group.clique ? range(group.cells.children) || group.label : "In no clique");
    group.troubled = members.some((node) => node.troubled);
    write(group.tally, `${usable}/${members.length}`);
    group.box.ariaLabel = `${group.clique || "In no clique"}: ${usable} of ${members.length} usable`;
    group.box.classList.toggle("short", usable < members.length);
    group.box.classList.toggle("broad", !group.clique || members.length > 72);
  }

  // People know a rack by its hosts, such as gpu[001-018], sooner than by its UUID.
  function range(cells) {
    const names = [...cells].map((cell) => cell.node.name.match(/^(.*?)(\d{1,12})$/) ?? []), [, head, first] = names[0];
    const unbroken = names.length > 1 && names.every(([, start, number], at) => start === head && number - first === at);
    return unbroken && head.length < 8 ? `${head}[${first}-${names.at(-1)[2]}]` : "";
  }

  document.addEventListener("news", ({ detail: { afresh, changes } }) => {
    const touched = new Set(), focus = document.activeElement;
    if (afresh) {
      odd.clear();
      for (const name of nodes.keys()) if (!Object.hasOwn(changes.cells, name)) place(name, null, touched);
    }
    for (const [name, how] of Object.entries(changes.odd)) {
      odd.set(name, how);
      if (nodes.has(name)) paint(nodes.get(name), touched);
    }
    for (const [name, fields] of Object.entries(changes.cells)) place(name, fields, touched);
    if (!touched.size && !afresh) return;
    const grown = [...touched].some((group) => group.grown);
    touched.forEach(tidy);
    if (grown) {
      const sorted = [...groups.values()].sort((a, b) => !a.clique - !b.clique || order(a.first, b.first));
      arrange(map, sorted.map((group) => group.box));
    }
    map.classList.toggle("dense", nodes.size > DENSE);
    if (focus.node && focus !== document.activeElement) { // it has moved to another clique, or was forgotten
      if (focus.isConnected) focus.node.group.box.hidden = false;
      (focus.isConnected ? focus : map).focus({ preventScroll: true });
    }
    document.dispatchEvent(new Event("drawn"));
  });
}
