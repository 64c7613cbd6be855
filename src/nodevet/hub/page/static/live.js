// Asks the hub each second for what has changed. It holds no stream: browsers allow a host only six for all tabs.
"use strict";
{
  const EVERY = 1000, PATIENCE = 6000;
  const main = document.querySelector("main"), pulse = document.getElementById("pulse");
  const alarm = document.getElementById("alarm"), search = document.getElementById("search");
  let cursor = main.dataset.cursor ?? "", ahead = 0, heard = Date.now();

  const opened = new Map(); // what the viewer has opened or closed, by its key
  const nameOf = (stop) => `${stop.closest("details")?.dataset.key} ${stop.href}`;

  const write = (element, text) => {
    if (element.textContent !== text) element.textContent = text;
  };

  function ago(time) {
    const seconds = (Date.now() + ahead - time) / 1000, size = Math.abs(seconds);
    if (size < 60) return seconds < -5 ? "within a minute" : "just now";
    const [unit, name] = size < 7200 ? [60, "min"] : size < 172800 ? [3600, "h"] : [86400, "days"];
    const span = `${Math.floor(size / unit)} ${name}`;
    return seconds < 0 ? `in ${span}` : `${span} ago`;
  }

  // The HTML comes from the hub's templates, which escape all foreign text.
  function replace(panel, html) {
    const stops = () => [...panel.querySelectorAll("a, button, summary")];
    const same = (stop) => stop.tagName === was.tagName && nameOf(stop) === nameOf(was);
    const was = document.activeElement, place = stops().indexOf(was);
    panel.innerHTML = html;
    for (const details of panel.querySelectorAll("details")) details.open = opened.get(details.dataset.key) ?? details.open;
    if (place < 0) return;
    // A list that is sorted by badness changes its order, and the focus should stay with its link.
    const now = stops(), next = now[place] && same(now[place]) ? now[place] : now.find(same) ?? now[place];
    next?.focus({ preventScroll: true });
  }

  function show(state, word, warning) {
    document.body.dataset.link = state;
    write(pulse, word);
    write(alarm, warning);
    alarm.hidden = !warning;
  }

  async function ask() {
    let news;
    try {
      const address = new URL(main.dataset.news, location.origin);
      address.searchParams.set("after", cursor);
      const answer = await fetch(address, { signal: AbortSignal.timeout(cursor ? PATIENCE : 5 * PATIENCE) });
      if (answer.status === 401 || answer.status === 403) return location.reload(); // to the sign-in form
      if (!answer.ok) throw new Error(answer.statusText);
      news = await answer.json();
    } catch {
      const when = new Date(heard + ahead).toISOString().slice(0, 19).replace("T", " ");
      return show("lost", "No answer", `The hub does not answer. This is how things stood at ${when} UTC. Trying again.`);
    }
    heard = Date.now();
    ahead = news.now * 1000 - heard;
    cursor = news.cursor;
    for (const [id, html] of Object.entries(news.changes.panels)) replace(document.getElementById(id), html);
    document.dispatchEvent(new CustomEvent("news", { detail: news }));
    if (news.trouble) show("lost", "Out of date", `This may be out of date: ${news.trouble}`);
    else show("live", "Live", "");
  }

  async function follow() {
    try {
      if (document.hidden && cursor) show("idle", "Catching up", "");
      else await ask();
      for (const time of document.querySelectorAll("time")) write(time, ago(Date.parse(time.dateTime)));
    } finally {
      setTimeout(follow, EVERY);
    }
  }

  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === search || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    search.focus();
    search.select();
  });
  main.addEventListener("click", ({ target }) => {
    const details = target.closest("summary")?.parentElement;
    if (details) opened.set(details.dataset.key, !details.open);
  });
  follow();
}
