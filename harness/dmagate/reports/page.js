"use strict";
// The page reads without this script, which adds the keyboard, the filters and copying.

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const named = (hash) => document.getElementById(hash.slice(1));
const isCell = (element) => element?.matches("dialog.cell");
const COPIED_FOR = 3000; // milliseconds
let opener = null;
let copied = null;

function close(cell) {
  cell?.close();
  document.documentElement.classList.remove("held");
  forgetCopy();
}

// Shows the cell that the address names, or none.
function follow() {
  const target = named(location.hash);
  const shown = document.querySelector("dialog[open]");
  if (shown && shown === target) return;
  close(shown);
  if (isCell(target)) {
    // This is the page's own markup, in which all of a guest's text is escaped.
    const source = target.querySelector("noscript");
    if (source) target.innerHTML = source.textContent;
    opener ??= all(".matrix a").find((link) => link.hash === location.hash);
    document.documentElement.classList.add("held");
    target.showModal();
  } else if (target) {
    opener = null;
    target.closest("details")?.setAttribute("open", "");
    target.tabIndex = -1;
    target.focus();
    target.scrollIntoView();
  } else if (shown) {
    returnFocus();
  }
}

// focus() alone leaves a cell under the headings that stay in place.
function goTo(element) {
  element?.focus({ preventScroll: true });
  element?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function returnFocus() {
  goTo(opener?.offsetParent ? opener : document.querySelector("#filters input"));
  opener = null;
}

function dismiss(cell) {
  history.replaceState(null, "", location.href.split("#")[0]);
  close(cell);
  returnFocus();
}

function forgetCopy() {
  clearTimeout(copied?.timer);
  copied?.status.replaceChildren();
  copied = null;
}

async function copy(button) {
  const shown = button.parentElement.previousElementSibling;
  const exact = button.dataset.command;
  let done = true;
  try {
    await navigator.clipboard.writeText(exact ? JSON.parse(exact) : shown.textContent);
  } catch {
    // A page that came over plain HTTP has no navigator.clipboard.
    getSelection().selectAllChildren(shown);
    done = document.execCommand("copy");
  }
  forgetCopy();
  copied = { status: button.nextElementSibling, timer: done ? setTimeout(forgetCopy, COPIED_FOR) : null };
  copied.status.textContent = done ? "Copied." : "Selected. Press Ctrl+C to copy it.";
}

const wordsOf = (form) => form.elements.words.value.toLowerCase().match(/\S+/g) ?? [];

function textOf(cell) {
  const entities = { "&lt;": "<", "&gt;": ">", "&amp;": "&", "&quot;": '"', "&#x27;": "'" };
  // A link to another cell must not make this one match that one's name.
  const markup = cell.querySelector("noscript")?.textContent ?? cell.innerHTML;
  const text = markup.replace(/<a href="#(?!finding-).*?<\/a>|<[^>]*>/g, " ");
  return text.replace(/&#?\w+;/g, (entity) => entities[entity] ?? entity).toLowerCase();
}

const STATUS_WORDS = { FAILS: ["fail", "fails", "failed", "failing"], WAIVED: ["waived"], IMPROVED: ["improved"] };
const VERDICTS = ["exposed", "blocked", "inconclusive", "n/a"];
let index = null;

// What the filters know of each cell. A label is a word that says what the cell is, and not what its evidence mentions.
function indexed() {
  const cells = all("dialog.cell").map((element) => {
    const parts = element.id.split(".");
    const [protection, device, iommu] = parts.splice(-3);
    const { status, verdict, weakness } = element.dataset;
    const labels = [parts.join("."), protection, device, iommu, verdict, weakness, ...(STATUS_WORDS[status] ?? [])];
    return { element, id: element.id, status, verdict, weakness, protection, device, labels };
  });
  const labels = [...VERDICTS, ...Object.values(STATUS_WORDS).flat(), ...cells.flatMap((cell) => cell.labels)];
  return { cells, labels: new Set(labels) };
}

function matcher(word) {
  if (index.labels.has(word)) return (cell) => cell.labels.includes(word);
  if (/[*?]/.test(word)) {
    // A shell pattern, for the id or its first parts
    const source = word.replace(/\*+/g, "*").replace(/\W/g, (sign) => ({ "*": ".*", "?": "." })[sign] ?? `\\${sign}`);
    const pattern = new RegExp(`^${source}(\\.|$)`);
    return (cell) => pattern.test(cell.id);
  }
  const inId = (cell) => cell.id.includes(word);
  if (word.includes(".") && index.cells.some(inId)) return inId;
  return (cell) => (cell.text ??= textOf(cell.element)).includes(word);
}

function filterCells(form) {
  index ??= indexed();
  const choices = all("select", form).filter((select) => select.value);
  const tests = [...choices.map(({ name, value }) => (cell) => cell[name] === value), ...wordsOf(form).map(matcher)];
  const kept = new Set(index.cells.filter((cell) => tests.every((test) => test(cell))).map((cell) => `#${cell.id}`));
  for (const link of all(".matrix a")) link.hidden = !kept.has(link.getAttribute("href"));
  for (const part of all(".matrix tbody tr, .matrices > div")) part.hidden = !part.querySelector("a:not([hidden])");
  for (const table of all(".matrix")) makeTabStop(table.querySelector("a:not([hidden])"));
  form.querySelector("output").value = `${kept.size} of ${index.cells.length} cells`;
}

function filterAudit(form) {
  const rows = all(".audit tbody tr");
  const words = wordsOf(form);
  for (const row of rows) {
    const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
  form.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} findings`;
}

// A matrix is one Tab stop, at the cell that last had the focus.
function makeTabStop(link) {
  link?.closest("table").querySelector('a[tabindex="0"]')?.setAttribute("tabindex", -1);
  link?.setAttribute("tabindex", 0);
}

function neighbour(link, key) {
  const place = link.parentElement;
  const line = /Left|Right|Home|End/.test(key)
    ? [...place.parentElement.cells]
    : all("tr", place.closest("tbody")).map((row) => row.cells[place.cellIndex]);
  let links = line.flatMap((cell) => all("a:not([hidden])", cell));
  if (/Home|End/.test(key)) return links.at(key === "Home" ? 0 : -1);
  const step = /Left|Up/.test(key) ? -1 : 1;
  // A filter may leave cells that share neither a row nor a column.
  const every = all("a:not([hidden])", place.closest("tbody"));
  const cutOff = document.querySelector(".matrix a[hidden]") && !links[links.indexOf(link) + step];
  if (cutOff) links = every;
  return links[links.indexOf(link) + step];
}

// Inside a box that scrolls sideways, `position: sticky` does not follow the window.
function keepHeadings() {
  for (const box of all(".matrices .wide")) {
    const passed = box.matches(".fits") ? 0 : Math.max(0, -box.getBoundingClientRect().top);
    box.querySelector("thead").style.setProperty("--passed", `${passed}px`);
  }
}

const sizes = new ResizeObserver((changes) => {
  const measures = changes.map(({ target: box }) => {
    const corner = box.querySelector("th");
    return [box, box.firstElementChild.offsetWidth <= box.clientWidth, corner.offsetWidth, corner.offsetHeight];
  });
  for (const [box, fits, width, height] of measures) {
    box.classList.toggle("fits", fits);
    box.style.setProperty("--names", `${width}px`);
    box.style.setProperty("--headings", `${height + 2}px`);
  }
  keepHeadings();
});

addEventListener("click", (event) => {
  const { target } = event;
  const link = target.closest("a");
  if (target.closest(".copy")) {
    copy(target);
  } else if (link?.matches(".close") || (isCell(target) && event.clientX < target.getBoundingClientRect().left)) {
    event.preventDefault();
    dismiss(target.closest("dialog"));
  } else if (link && isCell(named(link.hash)) && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    opener ??= link;
    history.pushState(null, "", link.hash);
    follow();
  }
});
addEventListener("keydown", (event) => {
  const shown = document.querySelector("dialog[open]");
  if (event.key === "Escape" && shown) {
    event.preventDefault();
    dismiss(shown);
  } else if (/^(Arrow|Home|End)/.test(event.key) && !event.altKey && !event.ctrlKey && event.target.matches(".matrix a")) {
    event.preventDefault();
    goTo(neighbour(event.target, event.key));
  }
});
addEventListener("focusin", ({ target }) => target.matches(".matrix a") && makeTabStop(target));
addEventListener("keyup", ({ key, target }) => key === "Tab" && target.matches(".matrix a") && goTo(target));
addEventListener("scroll", keepHeadings, { passive: true });
addEventListener("copy", forgetCopy);
addEventListener("cancel", (event) => dismiss(event.target), true);
addEventListener("input", ({ target: { form } }) => (form.id === "filters" ? filterCells : filterAudit)(form));
addEventListener("reset", ({ target }) => setTimeout(filterCells, 0, target));
addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", follow);
addEventListener("DOMContentLoaded", () => {
  for (const link of all(".matrix a")) link.tabIndex = -1;
  for (const table of all(".matrix")) {
    makeTabStop(table.querySelector("a"));
    sizes.observe(table.parentElement);
  }
  follow();
});
