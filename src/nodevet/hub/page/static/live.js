// Asks the hub each second for what has changed. It holds no stream: browsers allow a host only six for all tabs.
"use strict";
const live = { ahead: 0 }; // of the hub's clock, in ms

live.tellTimes = (within) => {
  for (const time of within.querySelectorAll("time")) {
    const seconds = (Date.now() + live.ahead - Date.parse(time.dateTime)) / 1000, size = Math.abs(seconds);
    const [unit, name] = size < 7200 ? [60, "min"] : size < 172800 ? [3600, "h"] : [86400, "days"];
    const span = `${Math.floor(size / unit)} ${name}`;
    if (size < 60) write(time, seconds < -5 ? "within a minute" : "just now");
    else if (size) write(time, seconds < 0 ? `in ${span}` : `${span} ago`);
  }
};

// The HTML comes from the hub's templates, which escape all foreign text.
live.show = (panel, html) => {
  const template = document.createElement("template");
  template.innerHTML = html;
  live.tellTimes(template.content);
  patch(panel, template.content);
};

{
  const EVERY = 1000, PATIENCE = 6000;
  const main = document.querySelector("main"), pulse = document.getElementById("pulse"), alarm = document.getElementById("alarm");
  let cursor = main.dataset.cursor ?? "", heard = Date.now();

  function showLink(state, word, warning) {
    document.body.dataset.link = state;
    if (pulse.textContent !== word) pulse.textContent = word;
    write(alarm, warning);
    alarm.hidden = !warning;
  }

  async function ask() {
    let news;
    try {
      const address = new URL(main.dataset.news, location.origin);
      address.searchParams.set("after", cursor);
      address.searchParams.set("edition", document.body.dataset.edition);
      const answer = await fetch(address, { signal: AbortSignal.timeout(cursor ? PATIENCE : 5 * PATIENCE) });
      if (answer.status === 401 || answer.status === 403) return location.reload(); // to the sign-in form, or an upgraded page
      if (!answer.ok) throw new Error(answer.statusText);
      news = await answer.json();
    } catch {
      const when = new Date(heard + live.ahead).toISOString().slice(0, 19).replace("T", " ");
      return showLink("lost", "No answer", `The hub does not answer. This is how things stood at ${when} UTC. Trying again.`);
    }
    heard = Date.now();
    live.ahead = news.now * 1000 - heard;
    cursor = news.cursor;
    for (const [id, html] of Object.entries(news.changes.panels)) live.show(document.getElementById(id), html);
    document.dispatchEvent(new CustomEvent("news", { detail: news }));
    if (news.trouble) showLink("lost", "Out of date", `This may be out of date: ${news.trouble}`);
    else if (main.querySelector("[data-stale]")) showLink("idle", "Selection is old", "");
    else showLink("live", "Live", "");
  }

  async function follow() {
    try {
      if (document.hidden && cursor) showLink("idle", "Catching up", "");
      else await ask();
      live.tellTimes(document);
    } finally {
      setTimeout(follow, EVERY);
    }
  }

  live.tellTimes(document);
  // The scripts after this one listen for the news, and the hub sends each change only once.
  if (main.dataset.news) document.addEventListener("DOMContentLoaded", follow);
  else pulse.hidden = true;
}
