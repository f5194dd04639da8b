"use strict";
// Only <main> is replaced on a refresh, so a filter that is being typed stays.
const main = () => document.querySelector("main");
const say = (text) => { document.getElementById("status").textContent = text; };
const now = () => new Date().toLocaleTimeString();

// A revocation's result is told once, and not again on a reload.
const url = new URL(location);
url.searchParams.delete("result");
history.replaceState(null, "", url);
setTimeout(() => document.getElementById("result")?.remove(), 15000);

// The list holds still while someone clicks, selects or tabs in it.
const paused = () =>
  document.hidden || !document.getElementById("live").checked ||
  main().querySelector(":active, :focus-visible") ||
  (!getSelection().isCollapsed && main().contains(getSelection().anchorNode));

let updated = now();

// Resting ten times as long as a scan took keeps a long list from loading Redis.
function rest() {
  const ms = Math.max(2000, 10 * main().dataset.took);
  say(`Updated ${updated}, every ${Math.round(ms / 1000)} s`);
  setTimeout(refresh, ms);
}

async function refresh() {
  try {
    const fresh = !paused() && await load();
    if (fresh && !paused()) {
      main().replaceWith(fresh);
      updated = now();
      return rest();
    }
    say(`Paused; updated ${updated}`);
  } catch (error) {
    main().classList.add("stale");
    say(`Out of date since ${updated}: ${error.message}`);
  }
  setTimeout(refresh, 2000);
}

async function load() {
  // fetch refuses a URL that has a password in it, and origin has none.
  const response = await fetch(url.origin + url.pathname + url.search, { signal: AbortSignal.timeout(30000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main[data-took]");
  if (!fresh) throw new Error(`the server answered ${response.status} without the list`);
  return fresh;
}

document.addEventListener("submit", (event) => {
  const form = event.target, lock = form.closest("section");
  if (!lock) return;
  const key = lock.querySelector("h2").textContent;
  const question = lock.querySelector(".done")
    ? `Clear the done mark of ${key}?\n\nIts work can then run again.`
    : `Revoke ${key}?\n\nThe holder with fence ${form.elements.fence.value} will be cancelled.`;
  if (!confirm(question)) event.preventDefault();
});

rest();
