// What works on every page: copying, and starting a search.
"use strict";

// A fragment stays in the browser, so it may be longer than a request.
const searchAddress = (text) => (text ? `/${text.length < 1000 ? "?" : "#"}q=${encodeURIComponent(text)}` : "/");

{
  const search = document.getElementById("search"), said = document.getElementById("said");
  const textBeside = (button) => button.closest(".copyable").firstElementChild;
  let saying;

  // `navigator.clipboard` needs HTTPS or localhost. The older way works everywhere, and leaves the focus alone.
  async function copy(text) {
    const fill = (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault());
    document.addEventListener("copy", fill);
    const isDone = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return isDone || navigator.clipboard?.writeText(text).then(() => true, () => false);
  }

  function find(text) {
    const isUnhandled = document.dispatchEvent(new CustomEvent("find", { detail: text, cancelable: true }));
    if (isUnhandled) location.assign(searchAddress(text));
  }

  document.addEventListener("click", async ({ target }) => {
    const finder = target.closest("[data-find]"), copier = target.closest(".copy");
    if (finder) find(finder.dataset.find || textBeside(finder).textContent);
    if (!copier) return;
    const isCopied = await copy(textBeside(copier).textContent);
    if (!isCopied) getSelection().selectAllChildren(textBeside(copier));
    said.textContent = isCopied ? "Copied" : "Selected. Press Ctrl-C to copy";
    clearTimeout(saying);
    saying = setTimeout(() => said.replaceChildren(), 2000);
  });

  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.ctrlKey || event.metaKey || isTyping(event)) return;
    event.preventDefault();
    search.focus();
    search.select();
  });

  search.form.addEventListener("submit", (event) => {
    if (search.value.length < 1000 || document.getElementById("map")) return;
    event.preventDefault();
    find(search.value);
  });
}

function isTyping({ target }) {
  return target.matches("textarea, select, input:not([type=checkbox], [type=radio])");
}
