// Back, Forward and a reload return to the same place: the scroll position, the focus, and what was opened, ticked or typed.
// The browser can't do that by itself, since the overview is still empty when it has loaded.
"use strict";
{
  const KEPT = 50; // places, for each tab
  const map = document.getElementById("map");
  const twins = (parent, name) => [...parent.children].filter((child) => identify(child) === name);

  function pathTo(node) {
    if (node === document.body) return [];
    const name = identify(node);
    return [...pathTo(node.parentElement), [name, twins(node.parentElement, name).indexOf(node)]];
  }

  const follow = (path) => path.reduce((parent, [name, at]) => parent && twins(parent, name)[at], document.body);

  function readPlaces() {
    try {
      return JSON.parse(sessionStorage.places);
    } catch {
      return {}; // there are none yet, or the browser forbids storage
    }
  }

  function save() {
    const focus = document.activeElement, { top } = focus.getBoundingClientRect();
    const each = (selector, key) => [...document.querySelectorAll(selector)].map((one) => [pathTo(one), key, one[key]]);
    const place = {
      scroll: scrollY, mapScroll: map?.scrollTop, focus: pathTo(focus), top: top >= 0 && top < innerHeight ? top : null,
      settings: [...each("details", "open"), ...each("[type=checkbox], [type=radio]", "checked"), ...each("[type=search]", "value")],
    };
    const others = Object.entries(readPlaces()).filter(([key]) => key !== visit).slice(-KEPT);
    try {
      sessionStorage.places = JSON.stringify(Object.fromEntries([...others, [visit, place]]));
    } catch {
      history.scrollRestoration = "auto";
    }
  }

  function restoreSettings() {
    for (const [path, key, value] of place.settings) {
      const one = follow(path);
      if (one) one[key] = value;
    }
  }

  function restorePosition() {
    const focus = place.focus.length && follow(place.focus);
    if (map) map.scrollTop = place.mapScroll;
    scrollTo(0, place.scroll);
    if (!focus) return;
    focus.focus({ preventScroll: true });
    if (place.top === null || focus.closest("header")) return;
    // What is above it may have grown or shrunk meanwhile.
    (map?.contains(focus) && place.mapScroll ? map : window).scrollBy(0, Math.round(focus.getBoundingClientRect().top - place.top));
  }

  const visit = history.state?.visit ?? `at ${Date.now()} ${Math.random()}`, place = readPlaces()[visit];
  history.replaceState({ visit }, "");
  history.scrollRestoration = "manual";
  addEventListener("pagehide", save);
  if (place) {
    restoreSettings();
    let isUntouched = true;
    for (const type of ["keydown", "pointerdown", "wheel"]) addEventListener(type, () => (isUntouched = false), { once: true, passive: true });
    if (map) document.addEventListener("usable", () => isUntouched && (restoreSettings(), restorePosition()), { once: true });
    else restorePosition();
  }
}
